import pytest

from cranioshape.networks.weights import get_pretrained_path

pytestmark = pytest.mark.slicer


@pytest.mark.parametrize(
    ("module", "button"), [("TRACE", "build"), ("ImplantCompletion", "generate")]
)
def test_weights_setting_is_passed_to_the_job(app, open_panel, module, button):
    panel = open_panel(module)
    assert not app.click_and_wait(panel, "demo")
    panel.ui.weights.currentPath = str(get_pretrained_path("locator"))
    assert app.click_and_wait(panel, button) == [
        f"{get_pretrained_path('locator')}: holds no network that this job can use"
    ]
