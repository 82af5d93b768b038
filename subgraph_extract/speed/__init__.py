"""Making blocks fast, and measuring them."""
