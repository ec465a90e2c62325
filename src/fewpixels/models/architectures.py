"""The classifiers that can be trained, and built again from a name in a model file."""

import re
from typing import Any

import torch
from torch import Tensor, nn

from fewpixels.core.errors import InputError, as_input_error

CHIP = "chip"
VIEW, VIEW_WIDTH = "view", 40
VGG16 = "vgg16-cifar"
SHORT_NAMES = {
    "chip": CHIP,
    "densenet121": "timm:densenet121",
    "googlenet": "torchvision:googlenet",
    "inceptionv3": "timm:inception_v3",
    "resnet50": "timm:resnet50",
    "shufflenet": "torchvision:shufflenet_v2_x1_0",
    "vgg16": VGG16,
    "vgg16cifar": VGG16,
    "view": VIEW,
}


def canonical_architecture(name: str) -> str:
    """The name that is recorded. It is one of the installed libraries' own, never an address or a module."""
    if short := SHORT_NAMES.get(re.sub(r"[-_ ]", "", name.lower())):
        return short
    zoo, _, name_in_zoo = name.rpartition(":")
    if zoo == "torchvision":
        from torchvision import models

        if name_in_zoo.lower() in models.list_models(module=models):
            return name.lower()
    elif zoo in ("", "timm") and re.fullmatch(r"[\w.-]+", name_in_zoo):
        import timm

        if timm.is_model(name_in_zoo):
            return f"timm:{name_in_zoo}"
    raise InputError(
        f"There is no architecture named {name!r}. Use chip, densenet121, googlenet, inception_v3, resnet50, "
        "shufflenet, vgg16, timm:NAME, torchvision:NAME or file.py:function."
    )


def build(name: str, shape: tuple[int, ...], classes: int, pretrained: bool = False) -> nn.Module:
    """For C x H x W input. With `pretrained`, all but the last layer starts from timm's published weights."""
    name = canonical_architecture(name)
    zoo, _, name_in_zoo = name.partition(":")
    if pretrained and zoo != "timm":
        raise InputError(f"Only timm's models have a pretrained start, and {name} is not one.")
    with as_input_error(f"{name} cannot be built"):
        if zoo == "timm":
            return _from_timm(name_in_zoo, shape, classes, pretrained)
        if name == CHIP:
            return _chip(shape, classes)
        if name == VIEW:
            return _view(shape[0], classes)
        network = _vgg16(classes) if name == VGG16 else _from_torchvision(name_in_zoo, classes)
        return _with_input_channels(network, shape[0])


def conv_block(inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(True))


def _chip(shape: tuple[int, ...], classes: int) -> nn.Module:
    """Small and fast. A large input is cut to a quarter at once, since speckle fills its finest scale."""
    side = min(shape[1:])
    layers: list[nn.Module] = [conv_block(shape[0], 16, 5, 2 if side >= 48 else 1)]
    if side >= 96:
        layers.append(nn.MaxPool2d(2, ceil_mode=True))
    for inputs, width in ((16, 32), (32, 64)):
        layers += [conv_block(inputs, width), conv_block(width, width), nn.MaxPool2d(2, ceil_mode=True)]
    layers += [conv_block(64, 96), conv_block(96, 96), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    return nn.Sequential(*layers, nn.Linear(96, classes))


class _ViewInput(nn.Module):
    """Compresses the values, and adds each pixel's place as two more channels.

    Radar returns span decades, and a target's shadow lies in the lowest of them. And a view has so few
    pixels that where they lie says much.
    """

    def forward(self, views: Tensor) -> Tensor:
        sides = (torch.linspace(-2, 2, side, device=views.device) for side in views.shape[2:])
        places = torch.stack(torch.meshgrid(*sides, indexing="ij")).to(views.dtype)
        joined = torch.cat([views.asinh(), places.expand(len(views), -1, -1, -1)], 1)
        return joined.contiguous(memory_format=torch.channels_last)


def _view(channels: int, classes: int) -> nn.Module:
    """For the views of a certified model, which have some 6 to 20 pixels a side."""
    layers: list[nn.Module] = [_ViewInput(), conv_block(channels + 2, VIEW_WIDTH)]
    for inputs in (VIEW_WIDTH, 2 * VIEW_WIDTH):
        layers += [conv_block(inputs, 2 * inputs, stride=2), conv_block(2 * inputs, 2 * inputs)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4 * VIEW_WIDTH, classes))


def _from_timm(name: str, shape: tuple[int, ...], classes: int, pretrained: bool) -> nn.Module:
    import timm

    config: Any = timm.get_pretrained_cfg(name)
    sized: dict[str, Any] = {"img_size": shape[1:]} if config and config.fixed_input_size else {}
    return timm.create_model(name, pretrained=pretrained, num_classes=classes, in_chans=shape[0], **sized)


def _from_torchvision(name: str, classes: int) -> nn.Module:
    from torchvision import models

    plain = {"aux_logits": False, "init_weights": False} if name in ("googlenet", "inception_v3") else {}
    network: nn.Module = models.get_model(name, num_classes=classes, **plain)
    return network


def _vgg16(classes: int) -> nn.Module:
    """With batch norm and a single linear layer, as is usual at 32 x 32."""
    from torchvision.models import vgg

    features = vgg.make_layers(vgg.cfgs["D"], batch_norm=True)
    return nn.Sequential(features, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, classes))


def _with_input_channels(network: nn.Module, channels: int) -> nn.Module:
    name, first = next(pair for pair in network.named_modules() if isinstance(pair[1], nn.Conv2d))
    if first.in_channels != channels:
        old: Any = first
        layout = old.out_channels, old.kernel_size, old.stride, old.padding
        network.set_submodule(name, nn.Conv2d(channels, *layout, bias=old.bias is not None))
    return network
