"""The definitions that pages show in tooltips and in their glossary."""

import re
from collections.abc import Mapping
from html import unescape

from probing.config.schema import PointsConfig

GLOSSARY = {
    "95% interval": (
        "A bootstrap confidence interval over the test rows or groups. It does not cover other splits or prompts."
    ),
    "Accuracy": "The fraction of rows that are classified correctly.",
    "Adjusted score": "The main score of a probe on activations from which LEACE erased the covariates.",
    "AUC": "The area under the ROC curve: the probability that a positive row outranks a negative one. Chance is 0.5.",
    "Average precision": "Precision averaged over recall, which summarizes the precision-recall curve.",
    "Bag of words": (
        "A linear model of the text's words, without the language model. It can score below chance if a word is "
        "equally frequent in every class."
    ),
    "Balanced accuracy": "The mean of the classes' recalls.",
    "Best head": "The head of a layer that cross-validation on the training rows selected. It gives the layer's score.",
    "Best layer": (
        "The layer that cross-validation on the training rows selected. Its test score need not be the highest."
    ),
    "Calibration error": "The mean gap between predicted probability and observed frequency, over ten bins.",
    "Causal effect": (
        "The change in the log-odds of the model's answer when one activation is steered toward the other class. At "
        "1, it equals the gap between the classes' mean log-odds."
    ),
    "Chance": "The score of the best constant prediction.",
    "Compression": (
        "The labels' description length without activations, divided by their online code length with them. At 1, the "
        "activations do not help."
    ),
    "Concept depth": (
        "The first layer whose score covers a set fraction of the rise from chance to the curve's plateau. The "
        "default fraction is 90%."
    ),
    "Control": "The score of the control task for word labels, and of the shuffled-label control otherwise.",
    "Control task": (
        "The same probe, trained and tested on a random label for each word type. It measures memorization."
    ),
    "Converging point": "The last layer whose variation rate is within the convergence tolerance (Jin et al. 2025).",
    "Covariates": "As a baseline, a model of the columns of dataset.covariates alone.",
    "F1": "The harmonic mean of precision and recall.",
    "Jump point": "The first layer whose variation rate reaches the jump threshold (Jin et al. 2025).",
    "Layer": "A transformer block, counted from 0. Its relative depth is its index divided by the number of layers.",
    "Log-probability": (
        "A linear model of the first, mean and minimum log-probability of the response's tokens. It measures what the "
        "model's confidence reveals without a probe."
    ),
    "Loss increase": "The rise in the model's loss, in nats per token, when LEACE erases the label at one layer.",
    "Mean-difference direction": (
        "The difference between the classes' mean activations on the training rows. It is not the probe's weight "
        "vector."
    ),
    "PCA": (
        "Principal component analysis of the training activations. Classes that overlap in two components can still "
        "be separable."
    ),
    "Peak": (
        "The test score at the best layer. With k-fold splits, each fold is scored at the layer that the other folds "
        "selected."
    ),
    "Positive class": "The class that probabilities, precision, recall and F1 refer to.",
    "Probe": (
        "A predictor of the label from one layer's activations. It shows what is decodable, not what the model uses."
    ),
    "Published": (
        "The result of Jin et al. (COLING 2025). Their prompts differ, and only protocol=paper shares their split and "
        "probes."
    ),
    "R²": "The fraction of the targets' variance that the predictions explain. Predicting the mean scores 0.",
    "Random directions": "The range of effects of random steering vectors with the same norm.",
    "Recall at 1% false positives": (
        "The fraction of positives that are detected at a false positive rate of at most 1%."
    ),
    "Regularization C": "The inverse regularization strength, selected by cross-validation on the training rows.",
    "Selectivity": "The probe's score minus the control's score.",
    "Settling point": (
        "The layer after the last variation rate outside the convergence tolerance (Jin et al. 2025). One noisy layer "
        "can move it."
    ),
    "Shuffled labels erased": "The 95% prediction interval of the loss increase for an eraser of permuted labels.",
    "Shuffled-label control": "The same probe, trained on permuted labels. Its expected score is chance.",
    "Spearman's correlation": "The rank correlation between predictions and targets.",
    "Standardized weight": "The change of the probe's output per standard deviation of a neuron in the training rows.",
    "Text length": "A model of the token and word counts alone.",
    "Untrained model": "The same probes on the same architecture with random weights.",
    "Use depth": (
        "The first layer whose causal effect at the question's last token exceeds random directions and reaches half "
        "of its maximum."
    ),
    "Variation rate": "A layer's score divided by the previous layer's score.",
    "Word identity": "The most frequent training label of each word, regardless of context.",
    "Zero-shot": "The score of the model's own answers to the question. A label bias lowers it.",
    "Zero-shot AUC": "The AUC of the log-odds of the model's own answers. A label bias does not affect it.",
}


def define_depth_metrics(config: PointsConfig) -> dict[str, str]:
    """Return the definitions that depend on `config`, with its thresholds."""
    plateau = "its plateau, the mean of the layers within sampling error of the highest"
    tolerance = f"{config.converge:.0%} of the previous layer's (Jin et al. 2025)"
    return {
        "Concept depth": f"The first layer whose score has risen {config.concept:.0%} of the way from chance to "
        f"{plateau if config.plateau else 'its highest value'}.",
        "Jump point": f"The first layer to score at least {config.jump:g} times the previous layer (Jin et al. 2025).",
        "Converging point": f"The last layer whose score is within {tolerance}.",
        "Settling point": f"The layer after the last one whose score is not within {tolerance}.",
    }


def select_definitions(html: str, overrides: Mapping[str, str]) -> dict[str, str]:
    """Return the sorted definitions of the terms that occur in `html`, outside its scripts and class names."""
    text = unescape(re.sub('<script[^<]*|class="[^"]*"', "", html)).lower()
    definitions = {**GLOSSARY, **overrides}
    return {term: definitions[term] for term in sorted(definitions, key=str.lower) if term.lower() in text}
