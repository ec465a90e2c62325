"""One 3 x 3 patch on the CIFAR set: `auto` against `sparse-rs` with five times the passes."""

import logging
import time

import common

import fewpixels as fp


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--passes", default="200,2000", help="Those of auto.")
    parser.add_argument("--attacks", default="auto,sparse-rs")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    model, data = common.load("resnet20", arguments.root)
    images, labels = common.first_correct(model, data, 200)
    print(common.machine(arguments.device))
    common.print_row("Attack", "Passes", "Fooled of 200", "CPU seconds")
    for passes in map(int, arguments.passes.split(",")):
        for attack in arguments.attacks.split(","):
            given, began = passes * (1 if attack == "auto" else 5), time.process_time()
            budget = fp.Budget(1, unit="patch:3")
            result = fp.attack(model, images, labels, budget, attack, passes=given, device=arguments.device)
            common.print_row(attack, given, int(result.success.sum()), f"{time.process_time() - began:.0f}")


if __name__ == "__main__":
    main()
