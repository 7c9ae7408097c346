from types import SimpleNamespace

import torch

from stopline.deployments.engine.pytorch.runtime.offload import Offloaded


def test_large_tensors_leave_wherever_they_are_held_and_come_back_the_same():
    """With main memory in the place of a GPU's."""
    linear, hidden, small = torch.nn.Linear(512, 512), torch.randn(512, 512), torch.randn(512)
    with torch.inference_mode():
        cached = torch.randn(512, 512)
    owner = SimpleNamespace(
        layers={"a": [linear]}, view=linear.weight.T, run=lambda x: x @ hidden @ cached + small
    )

    def run():
        with torch.no_grad():
            return owner.run(linear(small) @ owner.view)

    before = run()
    offloaded = Offloaded(owner, torch.device("cpu"))
    sizes = [each.untyped_storage().nbytes() for each in (linear.weight, hidden, cached, small)]
    assert sizes == [0, 0, 0, 2048]
    offloaded.restore()
    assert run().equal(before)
