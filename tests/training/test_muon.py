import torch

from fewpixels.training.muon import Muon, orthogonalised


def test_the_direction_is_near_the_orthogonal_factor_of_the_svd():
    for shape in ((32, 200), (200, 32)):
        matrix = torch.randn(shape)
        left, _, right = torch.linalg.svd(matrix, full_matrices=False)
        assert torch.cosine_similarity(orthogonalised(matrix).flatten(), (left @ right).flatten(), 0) > 0.97


def test_thin_weights_follow_adamw_and_large_ones_still_descend():
    start = [torch.randn(3, 40), torch.randn(32, 8, 3, 3)]
    ends = []
    for kind in (Muon, torch.optim.AdamW):
        weights = [each.clone().requires_grad_() for each in start]
        optimizer = kind(weights, lr=0.1)
        for _ in range(5):
            optimizer.zero_grad()
            sum(weight.square().sum() for weight in weights).backward()
            optimizer.step()
        ends.append(weights)
    (thin, large), (adams_thin, adams_large) = ends
    assert (
        torch.equal(thin, adams_thin)
        and not torch.equal(large, adams_large)
        and large.norm() < 0.95 * start[1].norm()
    )
