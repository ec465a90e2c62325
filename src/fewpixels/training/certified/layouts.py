"""The ways of splitting an image that are worth trying for a given k."""

from math import isqrt

from fewpixels.core.errors import InputError, check_share
from fewpixels.core.preprocessing import Size, height_and_width
from fewpixels.voting.views import MOST_VIEWS, Views

# Fewer views are each right more often, but more of them must agree. So many for each pixel of k are tried.
VIEWS_PER_PIXEL = 3.6, 4.4, 5.4
# A radar chip has its target in the middle. From this side on, only this share of it is looked at.
LEAST_CROPPED_SIDE, CHIP_WINDOW = 112, 0.75
LEAST_VIEW_SIDE = 2


def layouts_for(
    k: int, image: tuple[int, int], chips: bool, stride: Size | None, window: float | None
) -> list[Views]:
    """Fewest views first. Each can certify k pixels."""
    if window is None:
        window = CHIP_WINDOW if chips and min(image) >= LEAST_CROPPED_SIDE else 1
    check_share("window", window)
    height, width = (max(1, round(window * side)) for side in image)
    if stride is not None:
        views = Views(image, (height, width), height_and_width(stride))
        if views.largest_radius < k:
            raise InputError(
                f"{views.count} views certify at most {views.largest_radius} pixels. For k = {k}, choose a "
                f"stride that gives at least {2 * k + 1}."
            )
        return [views]
    possible = [
        Views(image, (height, width), (down, across))
        for down in range(1, min(height // LEAST_VIEW_SIDE, isqrt(MOST_VIEWS)) + 1)
        for across in (down, down + 1)
        if 2 * k < down * across <= MOST_VIEWS and across <= width // LEAST_VIEW_SIDE
    ]
    if not possible:
        raise InputError(
            f"Certifying {k:,} pixels takes at least {2 * k + 1:,} views, and {height} x {width} pixels do "
            f"not give so many (the limit is {MOST_VIEWS:,}). Lower k."
        )
    nearest = {min(possible, key=lambda views: abs(views.count - each * k)) for each in VIEWS_PER_PIXEL}
    return sorted(nearest, key=lambda views: views.count)
