"""The ways to time an engine. A scenario decides when to send each inference and when to stop.

It uses only the methods of `Engine`, so each scenario works on every backend.
"""
