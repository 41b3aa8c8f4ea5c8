"""Draw the demo's tissue, before any hospital has stained it. Lengths are in pixels of 0.5 µm."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

_WIDTH, _HEIGHT = 768, 672
_CYTOPLASM = 128  # on the eosin canvas, where 0 is unstained


class Patient(NamedTuple):
    """Factors around 1, shared by a patient's slides."""

    cell_size: float
    spacing: float
    haematoxylin: float
    eosin: float


class Section(NamedTuple):
    """``nuclei`` (0 to 1), ``cytoplasm`` (0 to about 2) and the boolean ``tissue`` are (height, width)."""

    nuclei: np.ndarray
    cytoplasm: np.ndarray
    tissue: np.ndarray
    patient: Patient


class _Canvas:
    def __init__(self, tissue: np.ndarray, patient: Patient, rng: np.random.Generator) -> None:
        self.tissue, self.patient, self.rng = tissue, patient, rng
        self.nuclei = Image.new("L", (_WIDTH, _HEIGHT))
        self.cytoplasm = Image.new("L", (_WIDTH, _HEIGHT), _CYTOPLASM)

    def scatter(self, spacing: float, jitter: float) -> np.ndarray:
        """(n, 2) points of x and y in the tissue, on a shaken and turned honeycomb."""
        spacing *= self.patient.spacing * self.patient.cell_size
        reach = int(_WIDTH / spacing)
        column, row = np.mgrid[-reach:reach, -reach:reach].reshape(2, -1)
        lattice = (column + row * np.exp(1j * np.pi / 3)) * np.exp(1j * self.rng.uniform(0, np.pi))
        points = np.stack([lattice.real, lattice.imag], axis=1) + self.rng.normal(0, jitter, (len(row), 2))
        points = points * spacing + (_WIDTH / 2, _HEIGHT / 2)
        points = points[((points >= 0) & (points < (_WIDTH, _HEIGHT))).all(axis=1)]
        return points[_at(self.tissue, points)]

    def ovals(
        self,
        layer: Image.Image,
        centres: np.ndarray,
        radii: tuple[float, float],
        shades: tuple[int, int],
        angles: np.ndarray | None = None,
    ) -> None:
        """Slightly ragged ovals, each with a shade from the given range."""
        count, turn = len(centres), np.linspace(0, 2 * np.pi, 14, endpoint=False)
        angles = self.rng.uniform(0, np.pi, count) if angles is None else angles
        sizes = self.rng.normal(1, 0.09, (count, 1)) * self.rng.normal(1, 0.04, (count, len(turn)))
        outlines = (radii[0] * np.cos(turn) + 1j * radii[1] * np.sin(turn)) * np.exp(1j * angles[:, None])
        outlines *= sizes * self.patient.cell_size
        corners = np.stack([outlines.real, outlines.imag], axis=2) + centres[:, None]
        draw = ImageDraw.Draw(layer)
        for polygon, shade in zip(corners, self.rng.integers(*shades, count), strict=True):
            draw.polygon(polygon.ravel().tolist(), fill=int(shade))


def _dense(canvas: _Canvas) -> None:
    """Many small, dark nuclei."""
    canvas.ovals(canvas.nuclei, canvas.scatter(15, 0.17), (3.7, 3.1), (200, 256))


def _haloed(canvas: _Canvas) -> None:
    """Few large nuclei, each in a pale halo."""
    centres = canvas.scatter(45, 0.1)
    canvas.cytoplasm.paste(190, (0, 0, _WIDTH, _HEIGHT))
    canvas.ovals(canvas.cytoplasm, centres, (18.5, 17), (15, 45))
    canvas.ovals(canvas.nuclei, centres + canvas.rng.normal(0, 1.2, centres.shape), (11, 9.5), (195, 245))


def _spindle(canvas: _Canvas) -> None:
    """Long nuclei among fibres that run the same way."""
    flow = canvas.rng.uniform(0, np.pi) + 0.35 * _noise(canvas.rng, 250)
    for shades in ((170, 230), (30, 80)):
        fibres = canvas.scatter(24, 0.5)
        canvas.ovals(canvas.cytoplasm, fibres, (45, 1.4), shades, _at(flow, fibres))
    centres = canvas.scatter(30, 0.25)
    angles = _at(flow, centres) + canvas.rng.normal(0, 0.06, len(centres))
    canvas.ovals(canvas.nuclei, centres, (18, 2.7), (200, 256), angles)


SUBTYPES: dict[str, Callable[[_Canvas], None]] = {"dense": _dense, "haloed": _haloed, "spindle": _spindle}


def draw_patient(rng: np.random.Generator) -> Patient:
    return Patient(*np.exp(rng.uniform(-1, 1, 4) * (0.15, 0.08, 0.12, 0.12)).tolist())


def draw_section(subtype: str, patient: Patient, rng: np.random.Generator) -> Section:
    canvas = _Canvas(_outline(rng), patient, rng)
    SUBTYPES[subtype](canvas)
    canvas.ovals(
        canvas.nuclei, canvas.scatter(90, 0.5), (3.5, 3.3), (230, 256)
    )  # lymphocytes, in every subtype
    nuclei = np.asarray(canvas.nuclei, np.float32) / 255 * (1 + 0.14 * _noise(rng, 2))
    cytoplasm = np.asarray(canvas.cytoplasm, np.float32) / _CYTOPLASM
    cytoplasm *= 1 + 0.12 * _noise(rng, 3) + 0.1 * _noise(rng, 12) + 0.06 * _noise(rng, 90)
    return Section(nuclei.clip(0, 1), cytoplasm.clip(0), canvas.tissue, patient)


def _outline(rng: np.random.Generator) -> np.ndarray:
    """One lobed piece with the area of about 25 patches of 96 px."""
    turn, waves = np.linspace(0, 2 * np.pi, 360, endpoint=False), np.arange(2, 40)[:, None]
    lobes = (
        rng.uniform(0, 0.16, waves.shape) / waves**1.2 * np.cos(waves * turn + rng.uniform(0, 7, waves.shape))
    )
    radius = rng.uniform(262, 282) * (1 + lobes.sum(axis=0))
    x, y = _WIDTH / 2 + 1.08 * radius * np.cos(turn), _HEIGHT / 2 + radius * np.sin(turn) / 1.08
    mask = Image.new("1", (_WIDTH, _HEIGHT))
    ImageDraw.Draw(mask).polygon(np.stack([x, y], axis=1).ravel().tolist(), fill=1)
    return np.asarray(mask)


def _noise(rng: np.random.Generator, grain: int) -> np.ndarray:
    """A smooth (height, width) field with a spread of about 1."""
    coarse = rng.standard_normal((_HEIGHT // grain + 1, _WIDTH // grain + 1), np.float32)
    return np.asarray(Image.fromarray(coarse).resize((_WIDTH, _HEIGHT), Image.Resampling.BILINEAR))


def _at(field: np.ndarray, points: np.ndarray) -> np.ndarray:
    return field[points[:, 1].astype(int), points[:, 0].astype(int)]
