"""Speculative decoding on the device: prefill, the drafter protocol, verification, and the decoding loop."""
