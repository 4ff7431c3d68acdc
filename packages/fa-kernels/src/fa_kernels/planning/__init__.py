"""From a call's shapes, strides and options to the launches that compute it."""
