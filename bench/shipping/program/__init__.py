"""The parts from which `bench engine` puts together `run.py` and `check.py`.

They run on the user's target, so they are written for Python 3.6 and numpy 1.13. `shipping/linking.py` copies
only what a program uses. Each runtime's file defines the same two classes, `Engine` and `Decoder`.
"""
