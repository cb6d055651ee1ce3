"""Makes the values that a network is run on: seeded ones, or those that the user gives."""

from pathlib import Path

# A language model is timed and scored on the first. Weights may be fitted to the second, so they never
# overlap.
OWN_TEXT = Path(__file__).with_name("scoring.txt")
CALIBRATION_TEXT = Path(__file__).with_name("calibration.txt")
