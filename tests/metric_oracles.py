"""Graph metrics in plain Python, by enumerating node pairs and paths."""

import graphlib
import itertools

import numpy as np


def get_edges(matrix):
    return {(i, j) for i, j in np.argwhere(matrix).tolist() if i != j}


def has_cycle(edges):
    sorter = graphlib.TopologicalSorter()
    for parent, child in edges:
        sorter.add(child, parent)
    try:
        sorter.prepare()
    except graphlib.CycleError:
        return True
    return False


def prune_to_dag(weights, threshold):
    edges = get_edges(abs(weights) > threshold)
    while has_cycle(edges):
        min_weight = min(abs(weights[edge]) for edge in edges)
        edges = {edge for edge in edges if abs(weights[edge]) > min_weight}
    return edges


def compute_accuracy(learned, true, nodes):
    """Return the accuracy metrics as the NOTEARS paper defines them."""
    node_pairs = ({(i, j), (j, i)} for i, j in itertools.combinations(range(nodes), 2))
    return {
        "shd": sum(pair & learned != pair & true for pair in node_pairs),
        "tpr": len(learned & true) / len(true) if true else np.nan,
        "fdr": len(learned - true) / max(len(learned), 1),
        "exact": int(learned == true),
    }


def compute_varsortability(true, variances):
    path_scores, endpoints = [], true
    while endpoints:
        path_scores += [(1 + np.sign(variances[j] - variances[i])) / 2 for i, j in endpoints]
        endpoints = {(i, k) for i, j in endpoints for parent, k in true if parent == j}
    return np.mean(path_scores) if path_scores else np.nan


def compute_run_metrics(weights, truth, covariance, threshold=0.3):
    learned, true = prune_to_dag(weights, threshold), get_edges(truth)
    residual = np.eye(len(weights))
    for edge in learned:
        residual[edge] -= weights[edge]
    return compute_accuracy(learned, true, len(truth)) | {
        "edges": len(learned),
        "score": np.trace(residual.T @ covariance @ residual) / 2,
        "varsortability": compute_varsortability(true, np.diag(covariance)),
    }
