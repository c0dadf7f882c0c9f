"""Calls that PyTorch must see: those that autograd records, and those that it traces or transforms.

This package imports PyTorch, so it is imported only by one who holds a tensor.

    forms        what a call does to its tensors, which need have no data
    operator     the one operator by which any kernel enters a graph
    derivatives  the kernels that give a call's gradients
    by_hand      the same, from a backward kernel that the user wrote
    steps        the two passes of a call, and the tensors that they make
    functions    those passes as autograd and torch.func know them
    recording    a direct call that needs a gradient, made in place
    functional   a call that is traced or transformed, made on new tensors
    compiling    what torch.compile traces in place of a call
"""
