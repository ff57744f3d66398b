"""PN-AE (Achlioptas et al., 2018) and DG-AE: the decoder's outputs correspond by their order."""

from torch import Tensor

from cranioshape.networks.layers import build_mlp
from cranioshape.networks.precision import use_mixed_precision
from training.trace.budgets import Budget
from training.trace.method import Batch, Method, build_backbone, compute_chamfer_loss


class Autoencoder(Method):
    def __init__(self, encoder: str, budget: Budget) -> None:
        super().__init__()
        self.encoder = build_backbone(encoder, budget)
        self.decoder = build_mlp(
            self.encoder.out_channels, *budget.scale_widths(1024, 1024), 3 * budget.control_count
        )

    def forward(self, points: Tensor) -> Tensor:
        with use_mixed_precision(points.device):
            codes = self.encoder(points, points).amax(1)
        return self.decoder(codes.float()).unflatten(1, (-1, 3))

    def compute_losses(self, batch: Batch, progress: float) -> dict[str, Tensor]:
        return {"loss": compute_chamfer_loss(self(batch.points), batch.second_view)}
