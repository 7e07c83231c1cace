"""The parts of the commands in the folder above."""
