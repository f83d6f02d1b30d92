"""The public path to `broadcast`, on which users build Jacobian rules of their own."""

from sublace.jacobians.rules.elementwise import Broadcast, broadcast, per_channel

__all__ = ["Broadcast", "broadcast", "per_channel"]
