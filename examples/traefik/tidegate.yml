# For the file provider:
#   traefik --entrypoints.web.address=:8080 --providers.file.filename=tidegate.yml
http:
  middlewares:
    tidegate:
      forwardAuth:
        address: http://127.0.0.1:8081/forward-auth
        # Behind a load balancer, set this to true and give the entry point its
        # forwardedHeaders.trustedIPs.
        trustForwardHeader: false
        authResponseHeaders: [Tidegate-Remaining, Tidegate-Flagged]

  routers:
    site:
      rule: PathPrefix(`/`)
      middlewares: [tidegate]
      service: site

  services:
    site:
      loadBalancer:
        servers:
          - url: http://127.0.0.1:3000
