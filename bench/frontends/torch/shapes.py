"""Works out the shapes of a module's inputs from --dim, --input-shape and the values that the user gave."""

from bench.core.errors import BenchError, spell_shape
from bench.core.fills import Values
from bench.core.given import matched
from bench.core.graph import Shape
from bench.core.sizes import HEIGHT, RESOLUTION, WIDTH
from bench.frontends.base import Source, size_problem
from bench.frontends.processors import Sides
from bench.frontends.torch.network import BATCH, Network


def named_sizes(source: Source) -> dict[str, int]:
    dims = source.options.dims
    return (dict.fromkeys((HEIGHT, WIDTH), dims[RESOLUTION]) if RESOLUTION in dims else {}) | dict(dims)


def asked_sides(source: Source) -> dict[str, int]:
    """Returns the height and width that the user asked for, for a module that must be built for them."""
    arrays = (
        fill.array.shape
        for fill in (*source.values.values(), *source.examples.values())
        if isinstance(fill, Values)
    )
    pictures = [shape[-2:] for shape in (*arrays, *source.options.input_shapes.values()) if len(shape) > 2][
        :1
    ]
    given = dict(zip((HEIGHT, WIDTH), pictures[-1], strict=True)) if pictures else {}
    return given | {name: size for name, size in named_sizes(source).items() if name in (HEIGHT, WIDTH)}


class Shapes:
    def __init__(self, network: Network, source: Source) -> None:
        self._network, self._place = network, source.definition
        names = list(network.ports)
        arrays = {
            n: fill.array.shape
            for n, fill in matched(source.values, names).items()
            if isinstance(fill, Values)
        }
        by_position = dict(zip(names, source.examples.values(), strict=False))
        arrays |= {name: source.examples.get(name, fill).array.shape for name, fill in by_position.items()}
        self._sizes: dict[str, int] = {}
        for name, shape in arrays.items():  # an array of another shape is refused when it is fed
            self._sizes |= {key: size for key, size in self._named(name, shape).items() if key != BATCH}
        self._replaced: dict[str, Shape] = {}
        for name, shape in source.options.shapes_for(names).items():
            if not (named := self._named(name, shape)) and len(shape) != len(network.ports[name].shape):
                raise BenchError(
                    f'{self._place}: the input "{name}" is {spell_shape(network.ports[name].shape)}, which '
                    f"{spell_shape(shape)} does not fit. Give --input-shape a size for each axis."
                )
            self._sizes |= named
            self._replaced[name] = shape
        self._sizes |= {name: size for name, size in named_sizes(source).items() if name in network.sizes}
        self.batch = self._sizes.pop(BATCH, network.batch)
        self.at(self.batch)

    @property
    def sides(self) -> Sides | None:
        sizes = {**self._network.sizes, **self._sizes}
        return (sizes[HEIGHT], sizes[WIDTH]) if {HEIGHT, WIDTH} <= sizes.keys() else None

    def at(self, batch: int) -> dict[str, Shape]:
        shapes = self._network.shapes(batch, self._sizes)
        for name, given in self._replaced.items():
            port, own = self._network.ports[name].shape, shapes[name]
            given = (*own[: len(own) - len(given)], *given)
            shapes[name] = tuple(
                a if isinstance(size, str) else b for size, a, b in zip(port, own, given, strict=True)
            )
        for name, shape in shapes.items():
            if problem := size_problem(shape):
                raise BenchError(
                    f'{self._place}: the input "{name}" {problem}. Use a smaller batch or --dim.'
                )
        return shapes

    def _named(self, name: str, shape: Shape) -> dict[str, int]:
        """Returns the named sizes that a shape gives. The shape may leave out the batch."""
        port = self._network.ports[name].shape
        port = port[1:] if port[:1] == (BATCH,) and len(shape) == len(port) - 1 else port
        if len(port) != len(shape):
            return {}
        return {key: size for key, size in zip(port, shape, strict=True) if isinstance(key, str)}
