"""Our baselines beside the same methods in the installed peers, on the same images and under our judge.

Each pair is untargeted, with eps 1, and ours gets about the passes that the peer spends on an image that it
never fools; SparseFool has no such limit, and gets our default.
Times are taken as in peers.py.
"""

import sys
import time
from collections import namedtuple
from types import SimpleNamespace

import common
import torch
from peers import PEER_BATCH, Counted, judged

import fewpixels as fp
from fewpixels.metrics.rates import Rate


def sparsefool(model, images, labels):
    import torchattacks

    return torchattacks.SparseFool(model)(images, labels)


def jsma(model, images, labels):
    """At most 20 values, and aimed at the runner-up class like ours."""
    import torchattacks

    targets = model(images).scatter(1, labels[:, None], -torch.inf).argmax(1)
    attack = torchattacks.JSMA(model, gamma=19.5 / images[0].numel())
    attack.set_mode_targeted_by_label(quiet=True)
    return attack(images, targets)


def one_pixel(model, images, labels):
    """50 members and 19 generations."""
    import torchattacks

    return torchattacks.OnePixel(model, pixels=3, steps=19, popsize=50, inf_batch=50)(images, labels)


def strattack(model, images, labels):
    from adv_lib.attacks import str_attack

    return str_attack(model, images, labels, binary_search_steps=4, max_iterations=50, retrain=False)


Pair = namedtuple("Pair", "library peer budget our_passes")
PAIRS = {
    "sparsefool": Pair("torchattacks", sparsefool, fp.Budget(20, unit="value"), 2000),
    "jsma": Pair("torchattacks", jsma, fp.Budget(20, unit="value"), 120),
    "one-pixel": Pair("torchattacks", one_pixel, fp.Budget(3), 1000),
    "strattack": Pair("adv-lib", strattack, fp.Budget(unit="value"), 600),
}


def print_result(method, library, model, images, labels, examples, passes, seconds) -> None:
    budget = PAIRS[method].budget
    examples, success = judged(model, images, labels, examples)
    changed = budget.count(images, examples)
    success &= changed <= (budget.k or torch.inf)
    common.print_row(
        method,
        budget.k_text,
        library,
        Rate(int(success.sum()), len(images)),
        f"{changed[success].float().median():g}",
        f"{(examples - images).flatten(1).norm(dim=1)[success].median():.2f}",
        f"{passes / len(images):,.0f}",
        f"{seconds:.1f}",
    )


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--images", type=int, default=50)
    parser.add_argument("--methods", nargs="+", default=list(PAIRS), choices=list(PAIRS))
    arguments = parser.parse_args()
    sys.modules.setdefault("visdom", SimpleNamespace(Visdom=None))
    model, data = common.load("resnet20", arguments.root)
    images, labels = common.first_correct(model, data, arguments.images)
    images, labels, model = (part.to(arguments.device) for part in (images, labels, model))
    model.requires_grad_(False)
    print(common.machine(arguments.device))
    common.print_row("Method", "k", "Library", "Success", "Median changed", "Median L2", "Passes", "Seconds")
    for name in arguments.methods:
        library, peer, budget, limit = PAIRS[name]
        # Imports and first calls stay out of the times.
        peer(model, images[:1], labels[:1])
        fp.attack(model, images[:2], labels[:2], budget, name, passes=9)

        torch.manual_seed(0)
        counted, start = Counted(model), time.perf_counter()
        batches = zip(images.split(PEER_BATCH), labels.split(PEER_BATCH), strict=True)
        examples = torch.cat([peer(counted, *batch) for batch in batches])
        seconds = time.perf_counter() - start
        print_result(name, library, model, images, labels, examples, counted.passes, seconds)

        start = time.perf_counter()
        result = fp.attack(model, images, labels, budget, name, passes=limit)
        passes, seconds = int(result.passes.sum()), time.perf_counter() - start
        print_result(name, "fewpixels", model, images, labels, result.adversarial, passes, seconds)


if __name__ == "__main__":
    main()
