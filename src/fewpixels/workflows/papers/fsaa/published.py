"""The figures of Wan, Liu, Niu, Lu and Li, Journal of Applied Remote Sensing 19(1), 2024, Tables 2 to 7.

Each row of five follows the order of MODELS.
"""

MODELS = {
    "densenet121": "DenseNet121",
    "googlenet": "GoogLeNet",
    "inception_v3": "InceptionV3",
    "resnet50": "ResNet50",
    "shufflenet": "ShuffleNet",
}
BASELINES = "laa", "sparsefool", "trpg", "tsaa-peng"

CHIPS = {
    "2S1": (299, 274),
    "BMP2": (233, 196),
    "BRDM2": (298, 274),
    "BTR60": (256, 195),
    "BTR70": (233, 196),
    "D7": (299, 274),
    "T62": (299, 273),
    "T72": (232, 196),
    "ZIL131": (299, 274),
    "ZSU234": (299, 274),
}
"""For training and for testing."""

CLEAN_ACCURACY = 98.72, 98.06, 96.17, 97.98, 96.66
ACCURACY = {
    "laa": (22.75, 12.77, 14.47, 14.41, 27.18),
    "sparsefool": (18.91, 15.34, 15.69, 14.18, 14.88),
    "trpg": (10.53, 12.24, 25.97, 10.33, 28.26),
    "tsaa-peng": (24.21, 26.53, 20.78, 14.67, 17.39),
    "fsaa": (10.18, 4.58, 11.38, 9.69, 12.82),
}
SSIM = {
    "laa": (0.9865, 0.9854, 0.9887, 0.9885, 0.9825),
    "sparsefool": (0.9802, 0.9811, 0.9827, 0.9830, 0.9840),
    "trpg": (0.9872, 0.9832, 0.9892, 0.9829, 0.9838),
    "tsaa-peng": (0.9884, 0.9819, 0.9879, 0.9873, 0.9822),
    "fsaa": (0.9885, 0.9860, 0.9896, 0.9893, 0.9858),
    "no-amplitude": (0.9176, 0.9045, 0.9682, 0.8883, 0.9197),
    "no-sparsity": (0.9761, 0.9722, 0.9801, 0.9778, 0.9821),
}
PERCENT_CHANGED = {
    "laa": (0.19, 0.21, 0.20, 0.19, 0.15),
    "sparsefool": (0.16, 0.19, 0.31, 0.18, 0.25),
    "trpg": (0.48, 0.62, 1.41, 0.40, 1.34),
    "tsaa-peng": (4.37, 4.31, 4.36, 4.56, 4.14),
    "fsaa": (0.04, 0.02, 0.02, 0.03, 0.02),
    "no-amplitude": (0.04, 0.03, 0.04, 0.03, 0.02),
    "no-sparsity": (100.0, 100.0, 100.0, 100.0, 100.0),
}
SECONDS = {
    "laa": (61.2398, 36.1987, 49.5689, 31.8370, 33.5758),
    "sparsefool": (1.3638, 0.2581, 0.2859, 0.1368, 0.0971),
    "trpg": (1.9560, 0.8819, 0.9922, 0.9920, 0.7665),
    "tsaa-peng": (7.5996, 1.9757, 2.4517, 1.6717, 1.5936),
    "fsaa": (0.0022, 0.0021, 0.0022, 0.0024, 0.0021),
    "no-amplitude": (0.0021, 0.0021, 0.0022, 0.0024, 0.0021),
    "no-sparsity": (0.0022, 0.0024, 0.0026, 0.0025, 0.0023),
}
SPEED_UP = tuple(
    round(min(SECONDS[baseline][column] for baseline in BASELINES) / seconds)
    for column, seconds in enumerate(SECONDS["fsaa"])
)
"""Of FSAA over the fastest baseline."""
