"""Implements `bench plot`. Only `runner` may be imported without loading matplotlib."""
