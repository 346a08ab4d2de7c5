"""Turns the operators that a method runs into machine code for this processor, through llvmlite."""
