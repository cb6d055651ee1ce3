"""The constants at the top of a program. Each is written there with its real value and its comment.

An `if` whose whole test is one of the switches is decided when the program is written.
"""

from pathlib import Path
from typing import Any, Dict, List

FOLDER = Path(__file__).resolve().parent
INSTALL: str = ""
MEASURED_ON: str = ""
ITEM: str = ""
ENGINE: str = ""
ENCODER: str = ""
BATCH: int = 0  # the most items in one call
ROWS: int = 0  # the batch size that the engine was built for
INPUTS: Dict[str, Dict[str, Any]] = {}
FRAMES: int = 0  # in a clip
LEAST_SCORE: float = 0  # of a box that is printed; --json gives them all
TEXTS: int = 0  # how many texts make an item
OUTPUTS: Dict[str, List[int]] = {}
THREADS: int = 0  # as when it was measured
LOAD_OPTIONS: Dict[str, Any] = {}  # without these, the runtime may compute otherwise than it did in the check
CHIP: str = ""

PROVIDER: str = ""
PROVIDER_OPTIONS: Dict[str, str] = {}
OPTIMIZATION: str = ""

COMPILER_OPTIONS: Dict[str, Any] = {}
ALLOWS_TF32: bool = False
CACHE_TYPE: str = ""
CACHE_SHAPES: List[List[int]] = []  # the heads and the width of each tensor of the cache

INPUT_SCALES: Dict[str, float] = {}  # what one step of each INT8 input stands for
PLUGINS: List[str] = []
PROFILE: int = 0  # the optimisation profile that was measured

WEIGHTS: str = ""
BLOBS: Dict[str, Dict[str, Any]] = {}  # ncnn's name for each input and output, and the axis of its batch

FLASH_ATTENTION: str = ""

FIRST_TOKENS: List[int] = []  # the decoder's prompt, which follows the encoder
NEW_TOKENS: int = 0
CAPACITY: int = 0  # the most tokens that the prompt and the answer may have together

FILES: Dict[str, str] = {}  # the SHA-256 hash of each
GRAPHS: Dict[str, str] = {}  # run.py does not need these, so they may be deleted
WHY_NONE: str = ""

# The switches.
IS_8_BIT = IS_ON_NVIDIA = IS_ON_THE_DLA = IS_FROM_ELSEWHERE = IS_CHANNELS_LAST = IS_4_BIT = False
IS_COMPILED = TAKES_FP16 = GIVES_FP16 = SKIPS_CUDNN_ATTENTION = False
HAS_LAYOUTS = HAS_PROFILES = HAS_IMPLICIT_BATCH = False
GENERATES = IS_BATCHED = HAS_PROVIDER = TAKES_PAIRS = TAKES_TEXTS = False
