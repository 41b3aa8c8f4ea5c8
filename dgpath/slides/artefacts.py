"""What is on a slide but is not its tissue: padding, pen marks and blur."""

import numpy as np

_MIN_SHARPNESS = 0.03


def padding(overview: np.ndarray) -> np.ndarray:
    """bool (H, W): the black that converters put where nothing was scanned."""
    return np.maximum(np.maximum(overview[..., 0], overview[..., 1]), overview[..., 2]) < 16


def pen_marks(overview: np.ndarray) -> np.ndarray:
    """bool (H, W): green, blue and black ink. Haematoxylin and eosin both take more green light than red."""
    red, green, blue = (overview[..., channel].astype(np.int16) for channel in range(3))
    brightest = np.maximum(np.maximum(red, green), blue)
    is_green = (green - red > 20) & (green > blue - 20)
    is_blue = (blue - red > 70) & (green > red - 8)
    is_black = (brightest < 100) & (brightest - np.minimum(np.minimum(red, green), blue) < 20)
    return is_green | is_blue | (is_black & (brightest >= 16))


def is_blurred(patch: np.ndarray, step: int = 1) -> bool:
    """Smooth along both rows and columns: fibres are smooth along one."""
    return (
        _sharpness(patch, step) < _MIN_SHARPNESS and _sharpness(patch.swapaxes(0, 1), step) < _MIN_SHARPNESS
    )


def _sharpness(patch: np.ndarray, step: int) -> float:
    """Along rows, squared differences between pixels ``step`` apart over those 8 steps apart.

    The ratio does not depend on contrast, so faint tissue counts as sharp. It falls to 1/64 as blur grows.
    """
    rows = patch[:: max(len(patch) // 16, 1), ::step, 1].astype(np.float32)
    near, far = (rows[:, 1:] - rows[:, :-1]).ravel(), (rows[:, 8:] - rows[:, :-8]).ravel()
    coarse = float(far @ far)
    return float(near @ near) / near.size / (coarse / far.size) if coarse else 1.0
