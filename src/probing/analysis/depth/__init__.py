"""Estimates of the depth at which a concept becomes decodable, computed from the score of each layer."""
