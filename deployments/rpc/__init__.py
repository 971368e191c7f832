"""How the ingress and the replicas call each other."""
