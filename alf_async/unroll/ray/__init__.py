"""Unrollers on Ray nodes. Ray runs in neither the trainer's process nor the paced one.

trainer <-shared memory-> gateway <-Ray-> relay <-shared memory-> unroller
link.py                   gateway.py      relay.py                unroll/tick.py
"""
