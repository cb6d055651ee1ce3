"""Values and helpers shared by the rest of `bench`. This package imports none of the other packages."""
