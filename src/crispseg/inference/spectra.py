"""What a photo's spectrum says of its blur.

A streak or a defocus disc wipes out some frequencies, in stripes or rings whose spacing gives its
size. All spectra here are (SIDE, SIDE), with frequency zero at index SIDE / 2.
"""

from functools import cache, lru_cache

import cv2
import numpy as np
from numpy.typing import NDArray

from crispseg.structures.windows import SPECTRUM_SIDE as SIDE

Floats = NDArray[np.float32]

_LAGS = np.arange(-SIDE // 2, SIDE // 2, dtype=np.float32)
_DISTANCE = np.hypot(_LAGS[:, None], _LAGS)
_RING = _DISTANCE.round().astype(np.intp)
_RING_SIZES = np.bincount(_RING.ravel())
SHORTEST, LONGEST = 4, 50
"""Of a streak, in pixels."""
_RADII = np.geomspace(1.5, 20, 256)


@lru_cache(8)
def _taper(length: int) -> Floats:
    inwards = np.minimum(np.arange(length), np.arange(length)[::-1]) + 0.5
    return (np.sin(np.minimum(4 * inwards / length, 1) * np.pi / 2) ** 2).astype(np.float32)


def tapered(grey: NDArray) -> Floats:
    """Without its mean and faded out, since a photo's borders would pass for sharp edges."""
    centred = grey.astype(np.float32) - np.float32(cv2.mean(grey)[0])
    return centred * _taper(grey.shape[0])[:, None] * _taper(grey.shape[1])


def transformed(centred: NDArray) -> Floats:
    """The Fourier transform of a real, even square, which is its own inverse but for a factor."""
    values = cv2.dft(np.fft.ifftshift(centred).astype(np.float32), flags=cv2.DFT_COMPLEX_OUTPUT)
    return np.fft.fftshift(values[..., 0])


def kernel_of(gains: Floats) -> Floats:
    """The filter that has about these gains, and keeps a photo's brightness.

    It fades out, or between the given frequencies its gains would swing wildly.
    """
    fade = np.outer(_taper(len(gains) - 1), _taper(len(gains) - 1))
    kernel = transformed(gains)[1:, 1:] * fade / gains.size
    return kernel + fade * (1 - kernel.sum()) / fade.sum()


def log_spectrum(grey: NDArray[np.uint8]) -> Floats:
    """The smoothed log power of the middle of a photo whose sides are at least SIDE."""
    height, width = (min(side, 512) // 64 * 64 for side in grey.shape)
    top, left = (grey.shape[0] - height) // 2, (grey.shape[1] - width) // 2
    waves = cv2.dft(tapered(grey[top : top + height, left : left + width]))
    power = cv2.mulSpectrums(waves, waves, 0, conjB=True) / waves.size
    logs = np.log(np.abs(power) + 1e-4) * _real_parts(waves.shape)
    cepstrum, lags = cv2.idft(logs, flags=cv2.DFT_SCALE), _LAGS.astype(np.intp)
    return transformed(cepstrum[lags][:, lags])


@lru_cache(4)
def _real_parts(size: tuple[int, int]) -> Floats:
    """1 where OpenCV's packed spectra hold a real part, and 0 at the imaginary ones."""
    impulse = np.zeros(size, np.float32)
    impulse[0, 0] = 1
    return np.asarray(cv2.dft(impulse))


def _ring_means(values: Floats) -> NDArray:
    return np.bincount(_RING.ravel(), values.ravel()) / _RING_SIZES


def _ripples(profiles: NDArray) -> NDArray:
    """Rows of values by frequency, less their trend and faded where noise usually prevails."""
    rows = np.atleast_2d(profiles)[:, 2 : SIDE // 2]
    trend = cv2.GaussianBlur(rows, (0, 1), 3, borderType=cv2.BORDER_REPLICATE)
    cycles = np.arange(rows.shape[1])
    return (rows - trend) * np.minimum(cycles / 4, 1) * np.exp(-cycles / 40)


def _disc(radii: NDArray) -> NDArray:
    """Each disc's gain at every whole number of cycles, by the transform of its projection."""
    across = (np.arange(64) + 0.5) / 64
    chords = np.sqrt(1 - across**2)
    cycles = radii[:, None] * np.arange(len(_RING_SIZES)) / SIDE
    return np.cos(2 * np.pi * cycles[..., None] * across) @ chords / chords.sum()


@cache
def _discs() -> tuple[NDArray, NDArray]:
    gains = _disc(_RADII)
    # A scene's power falls with frequency, and noise fills the rings of a weak one.
    power = gains**2 * (SIDE / (np.arange(gains.shape[1]) + 1)) ** 2.4
    patterns = _ripples(np.log(cv2.blur(power, (1, 3)) + 0.1))
    return gains, patterns / np.linalg.norm(patterns, axis=1, keepdims=True)


def likeliest_disc(spectrum: Floats) -> Floats:
    """The gains of the disc whose dark rings fit a log spectrum best."""
    gains, patterns = _discs()
    best = gains[(patterns @ _ripples(_ring_means(spectrum))[0]).argmax()]
    return np.interp(_DISTANCE, np.arange(len(best)), best).astype(np.float32)


def likeliest_streak(spectrum: Floats) -> Floats:
    """The gains of the straight streak that fits best: its vector is the cepstrum's deepest dip."""
    cepstrum = transformed(spectrum)
    cepstrum -= _ring_means(cepstrum)[_RING]
    dips = cv2.GaussianBlur(cepstrum, (0, 0), 2) - cv2.GaussianBlur(cepstrum, (0, 0), 0.8)
    # The scene's own cepstrum is large near the origin.
    trust = np.minimum(_DISTANCE / 11, 1) ** 2 * (_DISTANCE >= SHORTEST) * (_DISTANCE <= LONGEST)
    row, column = divmod(int(np.where(trust > 0, dips * trust, -np.inf).argmax()), SIDE)
    down = _LAGS[row] + _vertex(*dips[row - 1 : row + 2, column])
    across = _LAGS[column] + _vertex(*dips[row, column - 1 : column + 2])
    return np.sinc((down * _LAGS[:, None] + across * _LAGS) / SIDE).astype(np.float32)


def _vertex(before: float, at: float, after: float) -> float:
    """How far from the middle one the parabola through three values peaks."""
    return float(np.clip((after - before) / max(2 * (2 * at - before - after), 1e-6), -0.5, 0.5))


def evidence(grey: NDArray[np.uint8]) -> Floats:
    """(3, SIDE, SIDE): a photo's log spectrum, and the gains of the likeliest streak and disc."""
    spectrum = log_spectrum(grey)
    return np.stack([spectrum, likeliest_streak(spectrum), likeliest_disc(spectrum)])
