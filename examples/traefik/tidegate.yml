# For the file provider:
#   traefik --entrypoints.web.address=:8080 --providers.file.filename=tidegate.yml
http:
  middlewares:
    # Name this one first in each router.
    tidegate:
      chain:
        middlewares: [tidegate-before, tidegate-ask, tidegate-after]

    # Removes the headers that a client could forge, even through a trusted load balancer.
    # The entry point takes care of X-Forwarded-For and -Proto.
    tidegate-before:
      headers:
        customRequestHeaders:
          Tidegate-Cost: ""
          Tidegate-Flagged: ""
          Tidegate-Login: ""
          Tidegate-Message: ""
          Tidegate-Reference: ""
          Tidegate-Remaining: ""
          Tidegate-Signature: ""
          Tidegate-Status: ""
          Tidegate-Token: ""
          Path-Info: ""
          Script-Name: ""
          X-Original-URI: ""
          X-Original-URL: ""
          X-Rewrite-URL: ""
          Front-End-Https: ""
          X-Original-Host: ""
          X-Url-Scheme: ""
          X-Forwarded-Host: ""
          X-Forwarded-Method: ""
          X-Forwarded-Port: ""
          X-Forwarded-Prefix: ""
          X-Forwarded-Scheme: ""
          X-Forwarded-Server: ""
          X-Forwarded-Ssl: ""
          X-Forwarded-Uri: ""
          # Behind a CDN, delete the line of the header that `clients.header` names.
          CF-Connecting-IP: ""
          Client-IP: ""
          CloudFront-Viewer-Address: ""
          Fastly-Client-IP: ""
          Forwarded: ""
          Forwarded-For: ""
          True-Client-IP: ""
          X-Client-IP: ""
          X-Cluster-Client-IP: ""
          X-Envoy-External-Address: ""
          X-Forwarded: ""
          X-Original-Forwarded-For: ""
          X-Real-IP: ""

    tidegate-ask:
      forwardAuth:
        address: http://127.0.0.1:8081/forward-auth
        # Behind a load balancer, set this to true and give the entry point its
        # forwardedHeaders.trustedIPs.
        trustForwardHeader: false
        # The site gets headers with these names only from the gate: Tidegate-*, and any name
        # with `_` or `.`, which PHP and WSGI sites read as `-`.
        authResponseHeadersRegex: "^Tidegate-|[_.]"

    tidegate-after:
      headers:
        customRequestHeaders:
          Tidegate-Status: ""
        # The site's own are not for the client. Add any other that your site sends.
        customResponseHeaders:
          Tidegate-Cost: ""
          Tidegate-Login: ""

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
