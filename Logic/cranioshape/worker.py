"""The subprocess that runs the Slicer modules' requests. It exits when its input closes."""

import _thread
import os
import queue
import signal
import threading
import time
import traceback
from pkgutil import resolve_name
from typing import Any, BinaryIO

from cranioshape.runtime.startup import prepare_process
from cranioshape.schema import implant_requests, requests, shape_requests
from cranioshape.schema.errors import USER_ERRORS, describe_unexpected_error
from cranioshape.schema.requests import Failure, Progress, Request, Success

HANDLERS: dict[type[Request[Any]], str] = {
    requests.WriteDemoScans: "cranioshape.jobs.demo:write_versioned_demo_scans",
    requests.CreateDemoSkull: "cranioshape.jobs.demo:handle_demo_skull_request",
    implant_requests.SegmentBone: "cranioshape.jobs.implant_session:segment_input_bone",
    implant_requests.SegmentHead: "cranioshape.jobs.segment_session:create_segments",
    implant_requests.ExportModels: "cranioshape.jobs.segment_session:export_models",
    implant_requests.OpenResult: "cranioshape.jobs.implant_import:open_result",
    implant_requests.GenerateEstimate: "cranioshape.jobs.implant_session:generate_estimate",
    implant_requests.RestoreEstimate: "cranioshape.jobs.implant_session:restore_estimate",
    implant_requests.DrawSamples: "cranioshape.jobs.implant_session:draw_samples",
    implant_requests.SelectSource: "cranioshape.jobs.implant_session_kit:select_source",
    implant_requests.BuildParts: "cranioshape.jobs.implant_session_kit:build_parts",
    implant_requests.RestoreMandible: "cranioshape.jobs.implant_session_kit:restore_mandible",
    implant_requests.BuildGuides: "cranioshape.jobs.implant_session_kit:build_guides",
    implant_requests.ExportResults: "cranioshape.jobs.implant_session_kit:export_results",
    implant_requests.ExportParts: "cranioshape.jobs.implant_session_kit:export_parts",
    implant_requests.VoxeliseSurface: "cranioshape.jobs.implant_session:create_volume",
    shape_requests.BuildModel: "cranioshape.jobs.shape_session:build_model",
    shape_requests.OpenModel: "cranioshape.jobs.shape_session:open_model",
    shape_requests.RebuildModel: "cranioshape.jobs.shape_session:rebuild_model",
    shape_requests.SaveModel: "cranioshape.jobs.shape_session:save_model",
    shape_requests.ExportModel: "cranioshape.jobs.shape_session:export_model",
    shape_requests.LoadSubject: "cranioshape.jobs.shape_session:load_subject",
    shape_requests.ScoreScans: "cranioshape.jobs.shape_session:score_scans",
    shape_requests.UpdateModel: "cranioshape.jobs.shape_session:update_model",
    shape_requests.RestoreModel: "cranioshape.jobs.shape_session:restore_model",
    shape_requests.LoadGallery: "cranioshape.jobs.shape_session:load_gallery",
    shape_requests.LoadTexture: "cranioshape.jobs.shape_session:load_texture",
    shape_requests.SummarizeTable: "cranioshape.jobs.shape_session:summarize_covariates",
}
"""The function that takes each request and returns its result. It is imported on first use."""
# The fits that are running must finish first, which takes several seconds on a busy laptop.
_SHUTDOWN_TIMEOUT_S = 12.0

type _RequestQueue = queue.SimpleQueue[Request[Any] | None]


def _receive_requests(stream: BinaryIO, pending_requests: _RequestQueue) -> None:
    from cranioshape.messages import decode_message

    for line in stream:
        if request := decode_message(line):
            pending_requests.put(request)
    # The user cancelled, or Slicer exited. The interrupt lets a job remove its staged files.
    _thread.interrupt_main()
    pending_requests.put(None)
    time.sleep(_SHUTDOWN_TIMEOUT_S)
    os._exit(1)


def _handle_request(request: Request[Any]) -> Success | Failure:
    try:
        return Success(resolve_name(HANDLERS[type(request)])(request))
    except Exception as error:
        message = str(error) if isinstance(error, USER_ERRORS) else describe_unexpected_error(error)
        if isinstance(error, ModuleNotFoundError):
            message = (
                f"The worker's Python lacks '{error.name}'. Install CranioShape's packages there."
            )
        return Failure(message, traceback.format_exc())


def serve_requests() -> None:
    # Libraries must neither print into the replies nor read the requests: on Windows, loading
    # one can hang while a thread blocks on the standard input.
    request_stream, reply_stream = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    prepare_process()
    from cranioshape.messages import encode_message
    from cranioshape.runtime.progress import progress_listener

    signal.signal(signal.SIGINT, signal.default_int_handler)  # the parent may ignore it
    pending_requests: _RequestQueue = queue.SimpleQueue()
    arguments = (request_stream, pending_requests)
    threading.Thread(target=_receive_requests, args=arguments, daemon=True).start()

    def send_reply(reply: requests.Reply) -> None:
        reply_stream.write(encode_message(reply))
        reply_stream.flush()

    progress_listener.set(lambda *stage: send_reply(Progress(*stage)))
    try:
        while request := pending_requests.get():
            send_reply(_handle_request(request))
    finally:
        os._exit(0)  # without joining threads that are still fitting
