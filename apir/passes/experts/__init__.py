"""Mixtures of experts: finding them in the graph, dividing them over `ep`, and routing tokens to them."""
