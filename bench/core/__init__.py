"""The values and helpers that every other part uses. It imports none of those parts."""
