"""Defines the interface of a backend. Backends build and run engines, and scenarios do all the timing."""

import importlib
import time
from functools import reduce
from operator import mul
from typing import (
    TYPE_CHECKING,
    Any,
    Callable,
    ClassVar,
    Dict,
    Iterable,
    List,
    Mapping,
    NamedTuple,
    Optional,
    Sequence,
    Tuple,
    Union,
)

from .. import hardware, telemetry
from ..errors import Failure
from ..probes import Probe
from ..telemetry.sensors import Sensors
from ..wire import Arrays, Fields, Message
from .settings import Setting

if TYPE_CHECKING:  # Python 3.6 lacks it
    from typing import Literal

    from .decoding import Decoder, Sizes

Names = Tuple[str, ...]
_EMPTY: Fields = {}
MAX_NAME = 4000  # a fused layer's name joins those of all its parts
LayerTimes = List[Tuple[str, float]]  # each layer's name and milliseconds, in the order that they run


def import_runtime(module: str, title: str, remedy: Union[str, Callable[[], str]]) -> Any:
    try:
        return importlib.import_module(module)
    except Exception as error:  # a missing driver or library can raise many kinds of exception
        advice = remedy() if callable(remedy) else remedy
        raise Failure(f"{title} cannot be imported ({error}). {advice}") from None


def tensor_size(shape: Iterable[int], bits: int) -> Tuple[int, int]:
    """Returns a tensor's number of values and its bytes, as in a layer's `reads` and `writes`."""
    values = reduce(mul, map(int, shape), 1)
    return values, values * bits // 8


class Abilities(NamedTuple):
    """Declares what a backend can do on this device. The host relies on these fields, never on the name.

    A new ability takes one line here. The host checks the reply by these types, and `Description` has it.
    """

    name: str
    version: str
    kind: str = "cpu"  # any other word, such as "gpu" or "npu", means an accelerator
    precisions: Sequence[str] = ("fp32",)
    refusals: Dict[str, str] = _EMPTY  # why a precision or an option cannot be used
    emulated: Names = ()  # precisions that are emulated, and so only suit `bench diagnose`
    graph: str = "onnx"  # the format that it builds from
    opset: Optional[int] = 13  # the opset in which it is given Caffe networks; None if it takes no ONNX
    misread_in_fp16: Names = ()  # operators whose fp16 constants it gets wrong
    quantized_as: "Literal['cpu', 'flags', 'typed']" = "cpu"  # where it wants Q/DQ nodes
    options: Names = ()  # the build options that it obeys, beside the precision
    caches_engines: bool = False
    has_streams: bool = False
    has_profiler: bool = False
    dla_cores: int = 0
    telemetry: Optional[str] = None  # "gpu" if an NVIDIA GPU's sensors should be readable
    gpu: Fields = _EMPTY  # facts about the accelerator, with its name under "gpu"
    details: Fields = _EMPTY  # facts about the runtime, which results record
    title: str = "runtime"  # what `bench doctor` calls it
    checks: Tuple[Tuple[str, str], ...] = ()  # a topic and a text for each further line of `bench doctor`
    lowers_to: Optional[int] = None  # a graph of a newer opset is rewritten to this one, where that is exact
    rounds_itself: bool = False  # if so, it is given the fp32 graph for fp16 and bf16 too
    weight_bits: "Literal[7, 8]" = 8  # how many bits of an INT8 weight it can multiply without saturating
    adopts: Names = ()  # the extensions of the engine files, built elsewhere, that it runs
    build_settings: Names = ()  # its keys for --option that cannot change such an engine
    quantizes_dynamically: bool = False  # whether it has kernels that find a range at each inference
    # What `bench tune` tries. Each entry has KEY=VALUE pairs for --option, with spaces between them.
    tunings: Names = ()
    likely_tunings: Names = ()  # those of them that usually gain, and so are first tried together
    # Whether its 8-bit kernels want unsigned activations, and include a sigmoid and a product.
    computes_in_uint8: bool = False
    unsigned_weights: bool = False  # whether its products of signed 8-bit weights would saturate
    rewrites: Names = ()  # the names from --rewrite that it gets by default, in fp16 and INT8
    # Whether it builds one engine for the request's `ranges`: each input's least, best and most shapes.
    takes_ranges: bool = False
    generates: Optional[str] = None  # the format that it builds a decoder from, if it can generate tokens
    generation_precisions: Names = ()  # int8 and int4 among these stand for quantised weights
    generation_tunings: Dict[str, Names] = _EMPTY  # as `tunings`, for a decoder in each precision
    builds_probes: bool = False  # whether it has `probe`, which a roofline needs unless it builds from ONNX
    # Whether it runs a quantised transformer's other layers in fp32, except the request's `fp16_tensors`.
    needs_fp16_tensors: bool = False
    # The agent fills in the rest.
    settings: Names = ()  # its keys for --option
    loadgen: bool = False  # whether the device has MLPerf's LoadGen
    notes: Names = ()  # what the user should know about how the backend was opened


class Profiler:
    """Collects layer times. `run_once` must run one inference and return the time of each layer."""

    resolution_ms = 0.0  # by how much a layer may have taken longer than its clock says

    def __init__(self, run_once: Callable[[], LayerTimes]) -> None:
        self._run_once = run_once
        self._runs: List[LayerTimes] = []

    def run(self) -> None:
        self._runs.append(self._run_once())

    def finish(self) -> List[Tuple[str, List[float]]]:
        """Returns each layer's name, with its time in milliseconds in every run."""
        return [(same[0][0], [ms for _, ms in same]) for same in zip(*self._runs)]


class Engine:
    """A network that is built and ready to run. It is timed by the wall clock by default."""

    facts: Fields  # facts about the engine, including at least its size under "bytes"
    method = "wall-clock"  # how it is timed, as results record it
    is_queued = False  # whether `enqueue` returns before the work is done
    launch_remedy: Optional[str] = None  # advice for when the device has to wait for `enqueue`

    def set_inputs(self, inputs: Arrays) -> None:
        """Sets the inputs for all later inferences."""
        raise NotImplementedError

    def enqueue(self) -> None:
        """Starts one inference."""
        raise NotImplementedError

    def wait(self) -> None:
        """Returns when every inference has finished."""

    def settle(self) -> None:
        """Does the work that must follow an inference at the present shapes, such as capturing a graph."""

    def findings(self) -> Fields:
        """Returns facts about the engine that take work to find out. It is called after the timing."""
        return {}

    def outputs(self) -> Arrays:
        raise NotImplementedError

    def forget_outputs(self) -> None:
        """Clears the outputs, so that stale values cannot hide an inference that writes nothing."""
        raise NotImplementedError

    def round_trip(self) -> None:
        """Runs one inference, including any copies to and from the device."""
        self.enqueue()
        self.wait()

    def copy_in(self, inputs: Arrays) -> None:
        """Sets the inputs, and returns when they are on the device."""
        self.set_inputs(inputs)
        self.wait()

    def copy_out(self) -> Arrays:
        """Returns the outputs in arrays that no later inference writes to."""
        return self.outputs()

    def marks(self, count: int) -> List[Any]:
        """Returns `count` timestamp holders for `record`. A later call may reuse the same objects."""
        return [[0.0] for _ in range(count)]

    def record(self, mark: Any) -> None:
        """Records in `mark` the time at which all the work enqueued so far finishes."""
        self.wait()
        mark[0] = time.perf_counter()

    def elapsed_ms(self, start: Any, end: Any) -> float:
        return float(end[0] - start[0]) * 1000

    def memory_bytes(self) -> Optional[int]:
        """Returns the memory that the engine needs to run, or None if the runtime does not report it."""
        return None

    def twin(self) -> "Engine":
        """Returns this engine, with the same inputs, on another stream. Needed only with `has_streams`."""
        raise NotImplementedError

    def profiler(self) -> Profiler:
        """Returns a profiler that times this engine's layers. Needed only with `has_profiler`."""
        raise NotImplementedError

    def describe_layer(self, name: str) -> Fields:
        """Returns what its name tells of a layer that the profiler timed and that `facts` does not list."""
        return {"name": name}

    def close(self) -> None:
        pass

    def infer(self, inputs: Arrays) -> Arrays:
        self.set_inputs(inputs)
        self.forget_outputs()
        self.enqueue()
        self.wait()
        return self.outputs()


class CpuEngine(Engine):
    """An engine whose inferences are synchronous. A subclass needs to implement only `run`."""

    _inputs: Arrays
    _outputs: Arrays

    def run(self, inputs: Arrays) -> Arrays:
        raise NotImplementedError

    def set_inputs(self, inputs: Arrays) -> None:
        self._inputs = inputs

    def enqueue(self) -> None:
        self._outputs = self.run(self._inputs)

    def outputs(self) -> Arrays:
        return self._outputs

    def forget_outputs(self) -> None:
        self._outputs = {}


class Backend:
    """The base class of backends. The host reads the class attributes, and only the agent makes instances."""

    wants_gpus = False  # whether a container must be given the NVIDIA GPUs
    runs_only_what_the_host_can = False  # if so, a graph that the host cannot load is refused at once
    package = ""  # pip's name for the runtime, from which `bench doctor` words a board's installation
    setup_advice: Sequence[str] = ()  # extra lines for `bench doctor` if the backend does not start
    settings: ClassVar[Mapping[str, Setting]] = {}  # its keys for --option

    gpu_address: Optional[str] = None  # runs that have the same address use the GPU one at a time

    def __init__(self, options: Fields) -> None:
        """Starts the backend with the device's settings. Import the runtime here, with `import_runtime`."""

    @classmethod
    def wants_nvidia_gpus(cls, options: Fields) -> bool:
        """Returns whether a container needs the NVIDIA GPUs, for a device with these settings."""
        return cls.wants_gpus

    @classmethod
    def device_files(cls, options: Fields) -> Sequence[str]:
        """Returns the other files in /dev that a container needs."""
        return ()

    @staticmethod
    def inspect(options: Fields) -> Dict[str, Tuple[bool, str]]:
        """Checks each dependency. Returns whether it works, with its version or else how to repair it."""
        return {}

    def abilities(self) -> Abilities:
        raise NotImplementedError

    def open_sensors(self) -> Sensors:
        return telemetry.open_sensors(self.gpu_address, self.abilities().kind == "cpu")

    def load(self, spec: Fields) -> Optional[Engine]:
        """Returns a cached engine built from the same `spec`, if any. Needed only with `caches_engines`."""
        return None

    def build(self, request: Message) -> Engine:
        """Builds an engine from `graph_of(request)`. `request.fields` has each build option by name."""
        raise NotImplementedError

    def adopt(self, request: Message) -> Engine:
        """Loads the engine in `graph_of(request)`, for inputs of the field `shapes`. Needed with `adopts`."""
        raise NotImplementedError

    def decoder(self, engines: Mapping[str, Engine], sizes: "Sizes", spec: Fields) -> "Decoder":
        """Joins built engines into a decoder. `spec` is the main engine's. Needed only with `generates`."""
        raise NotImplementedError

    def probe(self, probe: Probe, spec: Fields) -> Engine:
        """Builds a probe with the options in `spec`, and sets its inputs. Needed with `builds_probes`."""
        raise NotImplementedError

    def bandwidth(self) -> Optional[float]:
        """Measures how many bytes a second the device can move from its memory, if that can be known."""
        return hardware.memory_bandwidth() if self.abilities().kind == "cpu" else None


def file_facts(request: Message, file_type: str) -> Fields:
    """Returns the facts of an engine that is the very file that the host sent."""
    return {"sha256": request.fields.get("graph_sha256"), "file_type": file_type}


def graph_of(request: Message) -> bytes:
    """Returns the graph to build, either from the message's payload or from its file on the device."""
    if not request.fields.get("path"):
        return request.payload
    with open(request.fields["path"], "rb") as file:
        return file.read()
