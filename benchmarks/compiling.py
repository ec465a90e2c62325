"""What `torch.compile` adds to the optimised model, and what it costs with an empty cache."""

import os
import tempfile
import time
from dataclasses import replace

import common
import torch

from fewpixels.classifier.health import probe_loss
from fewpixels.classifier.optimise.recipes import optimise, recipes_for
from fewpixels.classifier.prepared import prepare


def seconds(classifier, images, labels) -> float:
    """For one step of SAIF, which is three passes."""
    began = time.perf_counter()
    classifier.gradient(images, labels, probe_loss)
    classifier.logits(images).cpu()
    return time.perf_counter() - began


def main() -> None:
    arguments = common.parser(__doc__).parse_args()
    print(common.machine(arguments.device))
    common.print_row("Model", "Seconds to compile", "Speed-up, full batch", "Quarter batch")
    for name in ("resnet20", "chipnet", "shufflenet", "resnet50"):
        model, data = common.load(name, arguments.root)
        with prepare(model, data[0][0][None], 0, arguments.device) as prepared:
            eager = optimise(prepared.health, recipes_for(prepared.health, "auto")).classifier
            images, labels = (
                part.to(prepared.device) for part in common.first_correct(model, data, eager.chunks.size)
            )
            torch.compiler.reset()
            compiled = replace(eager, model=torch.compile(eager.model))
            # The second size makes torch compile for any size, which is what a shrinking batch runs on.
            cost = seconds(compiled, images, labels) + seconds(compiled, images[1:], labels[1:])
            cells = []
            for size in (len(images) - 1, len(images) // 4):
                batch = images[:size], labels[:size]
                times = [[seconds(each, *batch) for each in (eager, compiled)] for _ in range(11)]
                plain, fused = torch.tensor(times).median(0).values.tolist()
                cells.append(f"{plain / fused:.2f}")
            common.print_row(name, f"{cost:.0f}", *cells)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
        main()
