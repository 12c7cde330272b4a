"""All that this package knows of the insides of Dynamo and Inductor. It probes for features, never for versions."""
