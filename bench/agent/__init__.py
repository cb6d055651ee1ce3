"""All that runs on a device.

The host sends this source over stdin, so it imports nothing else of bench and only relatively.
It keeps to Python 3.6 and numpy 1.13, which is what a Jetson TX2 has.
"""
