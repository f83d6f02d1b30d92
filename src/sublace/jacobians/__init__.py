"""Per-example Jacobians of any network, read off its autograd graph.

For an operation that is linear in a weight, an example's Jacobian is a sum over positions of the
outer product of the gradient at the operation's output and its input. `engine` finds those
operations, checks what it found against autograd, and sends the rest to `generic`.

A cotangent is a vector in the space of the model's outputs, from which a backward pass starts. The
`pass` axis of a shape counts backward passes, each of which gives one row of the Jacobian for every
example. A position is a token, a pixel or a time step at which a weight is used. A site is an
operation at which a parameter meets the data.
"""
