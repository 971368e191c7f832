"""The process that serves HTTP and routes each request to a replica."""
