"""Interventions on hidden states: the causal curve, steering and ablation."""
