"""Words every warning. To add one, add a member to `Warn`, and call it with its values where it applies."""

from collections.abc import Iterable
from enum import Enum
from typing import Any


class Notice(str):
    """A warning. It is its words, which a result stores, and it knows the kind that they were made from."""

    kind: "Warn"
    values: dict[str, Any]

    def reworded(self, words: str) -> "Notice":
        notice = Notice(words)
        notice.kind, notice.values = self.kind, self.values
        return notice

    def at(self, place: str) -> "Notice":
        return self.reworded(f"{place}: {self}")


class Warn(Enum):
    """The kinds of warning. A second text is said once for several cells whose numbers differ."""

    def __init__(self, words: str, for_several: str | None = None) -> None:
        self.words, self.for_several = words, for_several

    def __call__(self, **values: Any) -> Notice:
        notice = Notice(self.words.format(**values).strip())
        notice.kind, notice.values = self, values
        return notice

    # Loading a network
    OUTPUT_LEFT_OUT = '{path}: the output "{output}" does not hold plain numbers, and is left out.'
    OUTPUT_UNWRAPPED = (
        '{path}: the output "{output}" is not a tensor. It is run and checked as the tensors behind it: '
        "{tensors}."
    )
    WINDOW_PAST_THE_EDGE = (
        "its last window lies wholly past the edge of the {shape} map, where Caffe gives {filler}. Use a "
        "kernel at least as large as the stride, or another input size."
    )
    WINDOW_OVERHANGS = (
        "its last window overhangs the map. It is averaged by stock Caffe's rule, but video-caffe leaves "
        "that to cuDNN, which may differ. Use a window that fits the map."
    )
    BATCH_STATISTICS = (
        "it normalises by the batch's own statistics, so each answer depends on the other rows. For "
        "inference, set use_global_stats: true."
    )
    CHANNELS_ASSUMED = "its database is taken to hold 3 channels. If not, give --input-shape."
    UNPOOLED_CLASSIFIER = (
        "{place}: its {window} window leaves {left} of the {shape} map, where a classifier needs 1×1: each "
        "class gets several scores. Use {remedy}global_pooling: true."
    )
    SEVERAL_SETS_OF_WEIGHTS = (
        'The checkpoint holds several sets of weights, and "{key}" was taken, as its library does. For '
        "another, give --weights FILE:{other}."
    )
    MEAN_BELOW_ONE = (
        "The mean is below 1, but it is subtracted from pixels of 0 to 255, before the scale. If it was "
        "meant for pixels of 0 to 1, as in PyTorch, give {flags}.{order}"
    )
    INPUT_SHAPE_CHANGED = "--batch changes the --input-shape {given} to {used}."
    STORED_PRECISION = (
        "{path}: the file is already in {precision}, so it is run once, as it is, whatever precisions were "
        "asked for. To compare precisions, export it in fp32."
    )
    ONE_PASS = (
        "This model generates, but because of {cause} this result is of one pass over all its inputs. Its "
        "items/s are not tokens a second."
    )
    EXPORTED_ONE_PASS = (
        "This graph is one pass over all its inputs, with no cache. `bench engine` hands over the parts that "
        "generate."
    )
    WRONG_MANIFEST = "{path} does not describe this engine. {remedy}"

    # Converting and building
    CALIBRATED_WITH_SEEDED_WEIGHTS = (
        "The weights are seeded, so it was calibrated on the seeded inputs{unused}. This shows speed, not "
        "accuracy."
    )
    CALIBRATED_ON_GIVEN_INPUTS = (
        "Quantisation was calibrated on the given inputs alone, which says nothing of its answers on others. "
        "Add --calibration DIR or --data DIR."
    )
    CALIBRATED_ON_NOISE = (
        "Trained weights were calibrated on seeded inputs, which can ruin their answers. Add --calibration "
        "DIR or --data DIR."
    )
    SCALES_ARE_FAULTY = "With these scales {fault}, so a run that has no --data will be unchecked."
    SCALES_ARE_FAULTY_IN_7_BITS = (
        "With these scales and 7-bit weights {fault}, so a run on a CPU without VNNI that has no --data will "
        "be unchecked."
    )
    SCALES_ARE_FAULTY_ON_A_GPU = (
        "With these scales as TensorRT uses them {fault}, so a run there that has no --data will be "
        "unchecked."
    )
    UNKNOWN_SCALES = (
        "The engine's scales are unknown, so the check allows the most that rounding to 8 bits ever may. For "
        "a tighter one, give --reference the quantised ONNX file, or score the engine with --data."
    )
    NOTHING_ROUNDED = "The {precision} pass leaves every layer of this net as it is. Compare with fp32."
    COMPUTED_IN_FP32 = "A CPU with no {precision} kernels computes such a file in fp32, with casts."
    PARTLY_ON_THE_DLA = "The DLA can take {on_the_dla} of {layers} layers. The rest ran on the GPU."
    TOO_MANY_THREADS = "--threads {threads} is more than the device's {cores} cores{taken}."
    NO_EFFECT = "{reason}, so {flag} changed nothing."
    UNTRACED_MACS = (
        "{share:.0%} of the MACs could not be traced to any of the engine's layers, so the roofline leaves "
        "them out."
    )
    NO_ROOFLINE = "There is no roofline, because {cause}."

    # The check
    NOT_CHECKED = "This result is not checked, because {cause}"
    UNCHECKED = "This result is unchecked, because {why}."
    FALLBACK_REFERENCE = "Checked against ONNX Runtime, which tests the engine but not the import. {cause}"
    AGAINST_ITSELF = (
        "This check is weak: it is ONNX Runtime against itself, so it cannot catch a wrong export. Give "
        "--reference the module that the file came from, or an .npz file of the outputs for --inputs."
    )
    VACUOUS = "The check proves nothing: {reason}. Use trained or seeded weights."
    LARGE_ERROR = (
        "Its outputs are off by {error:.2g}. Rounding explains that, but it can change answers. Score it "
        "with --data, or leave more layers unquantised with --keep-fp16 or --max-error 0.1."
    )
    CHECKED_BEFORE_SELECTION = (
        "What {node} selects depends on the data, so the check is of the tensors before it."
    )

    # Timing
    PROCESSES_DIFFER = (
        "The median differs between processes.{spread} Stop other work and pin the clocks.",
        "The median differs between processes, as the ranges show. Stop other work and pin the clocks.",
    )
    SAMPLE_CAP = (
        "The median was not within ±0.5% at the cap of {samples:,} samples.{spread} A larger batch is easier "
        "to time.",
        "The median was not within ±0.5% at the cap on samples. A larger batch is easier to time.",
    )
    TIME_CAP = (
        "The median was not within ±0.5% at the time cap.{spread} Stop other work and pin the clocks.",
        "The median was not within ±0.5% at the time cap. Stop other work and pin the clocks.",
    )
    BUSY_MACHINE = (
        "The machine was busy: {signs}. Latency and throughput may disagree, and both are worse than on an "
        "idle machine. Stop the other work and run this again.",
        "The machine was busy, so these are slower than when it is idle. Stop the other work and run again.",
    )
    LAUNCH_BOUND = "The GPU waits for the host to launch its kernels. {remedy}."
    TIMED_AFTER_A_BUILD = (
        "The engine could not be read back from the device's cache, so it was timed in a process that had "
        "run the builder. That can make it 5% slower. See `bench doctor`."
    )
    FELL_BACK_TO_THE_CPU = "{fallen:,} of {nodes:,} nodes fell back from {provider} to the CPU."
    NOT_DELEGATED = (
        "{fallen:,} of {operators:,} operators fell back from {delegate} to slower kernels: {kinds}."
    )
    OTHER_PRECISION = (
        "{share:.0%} of the arithmetic did not run in {precision}. --profile shows each layer's precision."
    )
    INVALID_SCENARIO = "LoadGen judges the {name} run invalid: {reason}. {remedy}."
    FASTER_WITH = "The pipeline would be faster with {libraries} on the device. Run `{line}` there."
    CANNOT_OVERLAP = (
        "The answers changed when the stages overlapped, so there is no figure for that. A stage may reuse "
        "an array that it has returned, share one with another stage, or give random answers."
    )
    FLIPPED_BY_ROUNDING = (
        '{count} of {total} answers are not those of the references. The stage "{stage}" differs first. '
        "Each stage is right on its own inputs, so rounding has flipped a close choice."
    )
    LABELS_UNUSED = "The whole is compared with the references, and no labels are used: {cause}"
    MISSED_FRAMES = "At {rate:g} Hz it missed {missed:,} of {frames:,} frames."
    BRIEF_TRIAL = (
        "This is a trial of `bench tune`, which is timed only briefly. Run its command for a full figure."
    )

    # Sensors
    UNREADABLE_RAILS = (
        "Energy is unknown, as the board's power rails cannot be read. This opens them until the next boot: "
        "sudo chmod -R a+rX /sys/bus/i2c/drivers/ina3221*/*-004*/"
    )
    NO_NVML = (
        "Energy, clocks and temperature are unknown, as NVML cannot be reached. Run `pip install "
        "nvidia-ml-py` for the device's Python."
    )
    MIG_SLICE = (
        "This GPU is a MIG slice. Energy and memory are unknown, as NVML gives only the whole card's. "
        "Measure them on a whole GPU."
    )
    CLOCKS_NOT_PINNED = (
        "The GPU's clock follows the load. For steady figures, run `sudo jetson_clocks` there."
    )
    THROTTLED = "The GPU was throttled ({causes}). {remedy}."
    BOARD_THROTTLED = "The board was throttled ({causes}). {remedy}."
    NO_VCGENCMD = (
        "Throttling and energy are unknown, as `vcgencmd` does not answer. It comes with Raspberry Pi OS. "
        "Run `sudo usermod -aG video $USER` there, or give a container the program and /dev/vcio*."
    )
    SAVING_POWER = (
        "The powersave governor holds the CPU at its lowest clock. This lifts it until the next boot: "
        "echo performance | sudo tee /sys/devices/system/cpu/cpufreq/policy*/scaling_governor"
    )
    OTHER_PROCESS = (
        "Another process is on this GPU, and may slow it and add to its energy. Find it with `nvidia-smi` "
        "and stop it, or choose another `gpu`."
    )

    # Data
    LINE_TAKEN_FOR_A_TITLE = (
        "{path}:{line}: this line names no file that is there, and was taken for a title."
    )
    REPEATED_ROWS = (
        "{path}:{line}: its file is listed twice, and is scored once. In all, {rows} did not count."
    )
    UNUSED_ARRAY = '{path}: "{name}" is not an input of the net, and was not used.'
    UNREADABLE_ITEMS = "{count:,} of {total:,} items cannot be read, and are left out: {named}{more}."
    TENSORS_AS_THEY_ARE = "The data is tensors, which are fed as they are. No preprocessing was applied."
    NO_MEAN = "No mean is subtracted. Most ImageNet nets need --mean 104,117,123; --mean 0 says none."
    HEAVILY_CROPPED = "Images of {size} are cropped to {side}. For whole ones, add --size {side}."
    TEXTS_CUT = (
        "{count:,} of the texts were cut to {length} tokens. The longest has {longest:,}, and --dim "
        "sequence=N sets the length."
    )
    PROMPTS_CUT = (
        "{count:,} of the prompts were cut to their last {length} tokens. The longest has {longest:,}, and "
        "--prompt-tokens sets the length."
    )
    GGUF_LACKS_TOKENIZER = (
        "llama.cpp's converter could not read the tokenizer ({cause}). The figures hold, but the file takes "
        "tokens and not text, and it has no importance matrix."
    )
    NOT_4_BITS = "It is listed as int4, but in {scheme} its layers have {bits:.1f} bits for each weight."
    NO_TOKENIZER = "It has no tokenizer, so it was checked on random tokens, and no text was scored. {cause}"
    PADDING_MATTERS = (
        "Padding changes this net's outputs, so its score is for texts padded to {length} tokens. Its "
        "library may give another for each text alone."
    )
    PADDING_MAY_MOVE_THE_TEXT = (
        "The net reads its last position, so texts are padded on the left. If it has learned positions, that "
        "changes its answers. Export it with position_ids, or with a padding token."
    )
    STILL_PADDED = (
        "Padding may change this net's answers, and bench padded {count:,} of the items to the least size of "
        "the range or to the largest of their batch. Lower that size, or let --batch start at 1."
    )
    SOUNDS_REPEATED = (
        "An engine has one length and this model takes no mask, so bench repeated {count:,} of the sounds to "
        "fill {seconds:g} s. Its library hears each sound alone, and may write a few other words."
    )
    WAITED_FOR_DATA = (
        "The engine spent most of the scoring waiting for data to be read and decoded. Its timing is not "
        "affected. To score sooner, use more cores, a local disk, smaller pictures or --limit."
    )

    # Scores
    NOT_SCORED = (
        "The weights are seeded, so a score would be chance and was not measured. Add --weights trained, or "
        "a file."
    )
    NO_REFERENCE_TO_AGREE_WITH = "Agreement needs a reference, so there is no score."
    NEAR_CHANCE = "Top-1 is {top1:.1f}%, near chance ({chance:.2g}%). Likely causes: {causes}."
    BELOW_CHANCE = "Accuracy is below chance ({chance:.3g}%). The labels may be numbered in another order."
    UNNAMED_TAGS = "The net does not name its tags, so it has no entities. Set id2label in its config.json."
    MASKS_STRETCHED = (
        "The net's own processor crops each picture, and its library stretches the answer over the whole of "
        "it. This score does the same. With --resize squash, the net sees whole pictures."
    )
    UNKNOWN_CATEGORIES = "The net has no class for {names}, so those boxes count as missed."
    NO_BOXES_FROM_ITS_LIBRARY = (
        "Almost no box is found. The weights may be untrained, or for other categories."
    )
    NO_BOXES = (
        "Almost no box is found. The net may have a head that bench does not know, need another "
        "--preprocess, or have other classes than these categories."
    )
    HEAD_INFERRED = (
        "Nothing that came with the net says how to read its scores, so bench inferred {how}. With the "
        "model's folder or hf:REPO, --preprocess settles that."
    )
    PICTURES_PADDED = (
        "An engine has one input size, so bench padded {count:,} of the pictures. The net takes no mask and "
        "sees that padding, which lowers its score. --resize squash usually costs less."
    )
    PICTURES_STRETCHED = (
        "An engine has one input size and this net takes no mask, so bench stretched {count:,} of the "
        "pictures. It may score lower than in its library, which gives each its own size."
    )

    # Other commands
    FP16_EMULATED = (
        "This CPU has no fp16 and rounds little but the weights. Overflow is found from the reference's "
        "ranges; for true errors, use a GPU."
    )
    INPUT_VALUES = 'The input "{name}" is {words}.'
    INT8_INPUT = 'The input "{name}" is INT8. Divide its values by {scale:.9g} and round them.'
    ROUNDED_BY_THE_RUNTIME = "The graph is in fp32, because that runtime rounds to {precision} itself."
    COMPANION_MISSING = "{name} is not in this machine's cache. Copy it from the net's own files."
    NO_PROGRAM = "The folder has no run.py, as {why}"
    TAKES_ARRAYS = "run.py takes the engine's inputs as arrays, as {why}"
    NO_SEEDED_TEST = (
        "`run.py --check` tests only the files, since the net has no repeatable outputs for seeded inputs."
    )
    TEST_NOT_KEPT = (
        "`run.py --check` tests only the files, since the right outputs were not in the cache. "
        "To get them, run this again and ship its result: {command}"
    )
    GRAPH_MISSING = "{problem} The engine runs without it, and `bench export` writes it."
    NO_CHECKSUMS = "{place}: it has no {name}, so its files cannot be verified. `bench pack` writes one."
    NO_RECORDING = (
        "{path} has no reference outputs, so it is checked against ONNX Runtime where there is no Caffe. "
        "{cause}"
    )
    DOWNLOAD_UNVERIFIED = "{workload}: its package gives no checksum, so the download cannot be verified."

    # What a device, a library or a reader of files has said in its own words
    RELAYED = "{text}"


def relayed(texts: Iterable[str | None]) -> list[Notice]:
    return [Warn.RELAYED(text=text) for text in texts if text]
