"""Runs the trials that `epd-lab verify` asks for, on the engines that it names."""
