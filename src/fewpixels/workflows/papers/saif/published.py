"""The settings and figures of Imtiaz et al., TMLR 2025 (arXiv:2212.07495), Tables 1 to 8.

Each k counts values, eps is on the 0-255 scale, and success is in percent.
"""

# The two goals and the three models, as the names of jobs have them.
TARGETED = "targeted"
UNTARGETED = "untargeted"
CIFAR = "cifar"
INCEPTION = "inception_v3"
RESNET = "resnet50"
EPSILONS = 255, 100, 10


def ks(model: str, goal: str, eps: int) -> tuple[int, ...]:
    """The five columns of a row of SUCCESS."""
    if model == CIFAR:
        return {255: (1, 2, 5, 10, 20), 100: (5, 10, 15, 20, 30), 10: (30, 40, 50, 60, 100)}[eps]
    if goal == TARGETED:
        return (1000, 2000, 3000, 4000, 5000) if eps == 10 else (100, 200, 600, 1000, 2000)
    return (200, 500, 1000, 2000, 3000) if eps == 10 else (10, 20, 50, 100, 200)


_NEVER = (0, 0, 0, 0, 0)
# By model, goal and eps, and then by method. The CIFAR-10 figures are of VGG-16.
SUCCESS: dict[tuple[str, str, int], dict[str, tuple[float, ...]]] = {
    (INCEPTION, TARGETED, 255): {
        "greedyfool": (0.4, 1.19, 19.36, 49.7, 87.82),
        "tsaa-he": (0, 1.15, 31.61, 77.01, 100),
        "homotopy": (0, 18.23, 90.97, 100, 100),
        "saif": (55.97, 84, 100, 100, 100),
    },
    (INCEPTION, TARGETED, 100): {
        "greedyfool": (0.2, 0.4, 4.59, 12.18, 25.35),
        "homotopy": (9.04, 18.27, 72.07, 100, 100),
        "saif": (21.73, 66.27, 100, 100, 100),
    },
    (INCEPTION, TARGETED, 10): {
        "greedyfool": (0.2, 1.39, 2.99, 5.59, 8.98),
        "homotopy": (0, 30.05, 58.27, 69.59, 85.03),
        "saif": (14.28, 44.79, 90.29, 94.97, 100),
    },
    (RESNET, TARGETED, 255): {
        "greedyfool": (0.59, 2.59, 28.94, 70.06, 96.21),
        "homotopy": _NEVER,
        "saif": (80.1, 100, 100, 100, 100),
    },
    (RESNET, TARGETED, 100): {
        "greedyfool": (0.2, 1.59, 12.57, 28.54, 44.11),
        "homotopy": _NEVER,
        "saif": (59.01, 90.72, 100, 100, 100),
    },
    (RESNET, TARGETED, 10): {
        "greedyfool": (5.59, 18.36, 30.14, 39.12, 47.5),
        "homotopy": _NEVER,
        "saif": (60.19, 80.02, 89.93, 90.42, 100),
    },
    (INCEPTION, UNTARGETED, 255): {
        "sparsefool": (1.59, 4.39, 15.37, 32.14, 32.14),
        "greedyfool": (3.99, 7.58, 16.57, 35.33, 62.87),
        "tsaa-he": (0, 0, 0, 0, 2.02),
        "pgd0": (0.81, 0.81, 3.63, 5.65, 7.8),
        "sa-moo": (9.52, 10.04, 14.28, 38.09, 39.47),
        "saif": (19.88, 60.16, 90.05, 100, 100),
    },
    (INCEPTION, UNTARGETED, 100): {
        "sparsefool": (0.79, 3.39, 9.98, 27.54, 48.9),
        "greedyfool": (2.39, 3.79, 10.18, 23.15, 45.11),
        "pgd0": (0, 1.24, 3.29, 5.22, 6.86),
        "sa-moo": (4.67, 9.52, 9.98, 14.28, 23.81),
        "saif": (0, 28.91, 60.26, 90.03, 100),
    },
    (INCEPTION, UNTARGETED, 10): {
        "sparsefool": (4.19, 14.17, 38.92, 67.86, 82.24),
        "greedyfool": (8.78, 22.55, 40.52, 65.07, 77.25),
        "tsaa-he": _NEVER,
        "pgd0": (4.83, 7.69, 11.21, 22.03, 30.47),
        "sa-moo": (4.76, 4.98, 5.02, 9.52, 10.98),
        "saif": (10.21, 52.4, 89.02, 90, 100),
    },
    (RESNET, UNTARGETED, 255): {
        "sparsefool": (1.79, 3.19, 8.78, 17.76, 33.33),
        "greedyfool": (4.19, 7.78, 21.76, 42.12, 72.26),
        "tsaa-he": (0, 0, 0, 1.95, 16.06),
        "pgd0": (11.2, 11.2, 11.67, 12.25, 12.25),
        "sa-moo": (27.98, 44.32, 45.12, 54.83, 60.91),
        "saif": (38.25, 61.72, 100, 100, 100),
    },
    (RESNET, UNTARGETED, 100): {
        "sparsefool": (1.39, 2.59, 7.58, 19.56, 35.72),
        "greedyfool": (2.2, 5.99, 15.77, 34.73, 61.68),
        "pgd0": (11.67, 12.25, 12.25, 12.25, 14.49),
        "sa-moo": (29.86, 34.1, 35.56, 39.83, 50.24),
        "saif": (20.42, 41.26, 79.32, 100, 100),
    },
    (RESNET, UNTARGETED, 10): {
        "sparsefool": (11.98, 39.92, 69.46, 90.02, 95.61),
        "greedyfool": (18.77, 47.7, 74.65, 93.41, 97.21),
        "tsaa-he": (0, 0, 0, 0.59, 6.89),
        "pgd0": (11.28, 11.28, 11.64, 12.8, 14.83),
        "sa-moo": (15.56, 17.82, 18.01, 18.94, 20.97),
        "saif": (50.04, 73.09, 95, 100, 100),
    },
    (CIFAR, UNTARGETED, 255): {
        "sparsefool": (10.78, 18.56, 38.32, 63.67, 85.23),
        "greedyfool": (0, 0, 24.75, 69.26, 85.83),
        "saif": (91.2, 92.87, 94.46, 96.35, 100),
    },
    (CIFAR, UNTARGETED, 100): {
        "sparsefool": (30.54, 51.5, 65.47, 74.45, 86.43),
        "greedyfool": (25.95, 55.09, 67.26, 73.65, 86.43),
        "saif": (91.89, 92.84, 93.57, 96.74, 97.8),
    },
    (CIFAR, UNTARGETED, 10): {
        "sparsefool": (19.36, 24.75, 27.94, 31.94, 44.51),
        "greedyfool": (33.93, 39.92, 45.91, 51.1, 66.27),
        "saif": (90.32, 91.57, 92.14, 92.65, 94.14),
    },
    (CIFAR, TARGETED, 255): {
        "greedyfool": (0, 0, 2.79, 13.17, 29.94),
        "saif": (12.36, 12.83, 27.02, 44.05, 61.1),
    },
    (CIFAR, TARGETED, 100): {
        "greedyfool": (2.2, 9.58, 14.97, 16.97, 30.74),
        "saif": (13.37, 21.03, 26.27, 36.18, 51.43),
    },
    (CIFAR, TARGETED, 10): {
        "greedyfool": (3.99, 5.19, 6.99, 8.98, 16.17),
        "saif": (5.46, 13.35, 18.13, 22.25, 29.26),
    },
}

LOCALISATION_KS = 200, 2000
"""The caption of Table 3 has the first, and the text the second."""
LOCALISATION = {
    ("sparsefool", UNTARGETED): 0.006,
    ("greedyfool", UNTARGETED): 0.001,
    ("tsaa-he", UNTARGETED): 0.006,
    ("saif", UNTARGETED): 0.126,
    ("saif", TARGETED): 0.118,
}
SECONDS = {
    "sparsefool": 20,
    "greedyfool": 1.7,
    "tsaa-he": 1.8,
    "sapf": 1142,
    "homotopy": 1500,
    "pgd0": 1.46,
    "sa-moo": 56.07,
    "saif": 15,
}
DENSE_SUCCESS = 100
DENSE_SHARE = 1
CARLINI_WAGNER = {(255, 600): 97.78, (100, 600): 98.30, (10, 3000): 88.97}
"""By eps and k."""
