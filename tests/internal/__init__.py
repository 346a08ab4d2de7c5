"""The internal parts that several test files need, so that moving or renaming one changes only this folder.

A test uses the public names where it can. Otherwise it imports from here, or from the module that it tests.
"""
