"""Splice our ops into a Dynamo graph, in place, before autograd sees it."""
