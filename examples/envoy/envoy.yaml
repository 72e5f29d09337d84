# envoy -c envoy.yaml
static_resources:
  listeners:
    - address: { socket_address: { address: 0.0.0.0, port_value: 8080 } }
      filter_chains:
        - filters:
            - name: envoy.filters.network.http_connection_manager
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
                stat_prefix: site
                # Without this, Envoy believes the client's own X-Forwarded-For.
                use_remote_address: true
                upgrade_configs: [{ upgrade_type: websocket }]
                http_filters:
                  - name: envoy.filters.http.header_mutation
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.header_mutation.v3.HeaderMutation
                      mutations:
                        # Headers that a client could forge. Envoy itself sets X-Forwarded-For and -Proto.
                        request_mutations:
                          - remove_on_match: { key_matcher: { prefix: tidegate- } }
                          - remove: path-info
                          - remove: script-name
                          - remove: x-original-uri
                          - remove: x-original-url
                          - remove: x-rewrite-url
                          - remove: front-end-https
                          - remove: x-original-host
                          - remove: x-url-scheme
                          - remove_on_match: { key_matcher: { safe_regex: { regex: "x-forwarded-(host|method|port|prefix|scheme|server|ssl|uri)" } } }
                          # PHP and WSGI sites read `_` and `.` in a name as `-`.
                          - remove_on_match: { key_matcher: { safe_regex: { regex: ".*[_.].*" } } }
                          # Behind a CDN, delete the line of the header that `clients.header` names,
                          # and add that header to both lists of actions below.
                          - remove: cf-connecting-ip
                          - remove: client-ip
                          - remove: cloudfront-viewer-address
                          - remove: fastly-client-ip
                          - remove: forwarded
                          - remove: forwarded-for
                          - remove: true-client-ip
                          - remove: x-client-ip
                          - remove: x-cluster-client-ip
                          - remove: x-envoy-external-address
                          - remove: x-forwarded
                          - remove: x-original-forwarded-for
                          - remove: x-real-ip
                        # The site's Tidegate-* are not for the client. This spares a refusal's Tidegate-Reference.
                        response_mutations:
                          - remove_on_match: { key_matcher: { safe_regex: { regex: "tidegate-([^r]|r[^e]|re[^f]).*" } } }
                  # Notes the site's Tidegate-Cost before the filter above removes it.
                  - name: envoy.filters.http.header_to_metadata
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.header_to_metadata.v3.Config
                      response_rules:
                        - { header: tidegate-cost, on_header_present: { metadata_namespace: tidegate, key: cost } }
                  - name: envoy.filters.http.ratelimit
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.ratelimit.v3.RateLimit
                      domain: site
                      # Longer than the store's timeout. By default Envoy waits 20 ms, and then lets the request through.
                      timeout: 0.5s
                      failure_mode_deny: true
                      rate_limit_service:
                        transport_api_version: V3
                        grpc_service:
                          envoy_grpc: { cluster_name: tidegate }
                          # initial_metadata: [{ key: authorization, value: "Bearer the listener's token" }]
                  - name: envoy.filters.http.router
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router
                route_config:
                  virtual_hosts:
                    - name: site
                      domains: ["*"]
                      routes: [{ match: { prefix: / }, route: { cluster: site } }]
                      typed_per_filter_config:
                        envoy.filters.http.ratelimit:
                          "@type": type.googleapis.com/envoy.extensions.filters.http.ratelimit.v3.RateLimitPerRoute
                          rate_limits:
                            # The request. Add each header that a rule reads, with skip_if_absent:
                            # otherwise leaving that header out would skip the gate.
                            - actions:
                                - remote_address: {}
                                - request_headers: { header_name: ":method", descriptor_key: method }
                                - request_headers: { header_name: ":authority", descriptor_key: host, skip_if_absent: true }
                                - request_headers: { header_name: ":path", descriptor_key: path, skip_if_absent: true }
                                - request_headers: { header_name: accept, descriptor_key: header.accept, skip_if_absent: true }
                                - request_headers: { header_name: accept-language, descriptor_key: header.accept-language, skip_if_absent: true }
                                - request_headers: { header_name: authorization, descriptor_key: header.authorization, skip_if_absent: true }
                                - request_headers: { header_name: cookie, descriptor_key: header.cookie, skip_if_absent: true }
                                - request_headers: { header_name: x-api-key, descriptor_key: header.x-api-key, skip_if_absent: true }
                                - request_headers: { header_name: x-forwarded-for, descriptor_key: header.x-forwarded-for, skip_if_absent: true }
                                - request_headers: { header_name: x-http-method, descriptor_key: header.x-http-method, skip_if_absent: true }
                                - request_headers: { header_name: x-http-method-override, descriptor_key: header.x-http-method-override, skip_if_absent: true }
                                - request_headers: { header_name: x-method-override, descriptor_key: header.x-method-override, skip_if_absent: true }
                            # For rules with `true_cost`, from the header that is noted above. Without such rules, leave
                            # this out: Envoy warns of each response that lacks the header.
                            - apply_on_stream_done: true
                              hits_addend: { format: "%DYNAMIC_METADATA(tidegate:cost)%" }
                              actions:
                                - generic_key: { descriptor_key: tidegate.true_cost, descriptor_value: "1" }
                                - remote_address: {}
                                - request_headers: { header_name: ":method", descriptor_key: method }
                                - request_headers: { header_name: ":authority", descriptor_key: host, skip_if_absent: true }
                                - request_headers: { header_name: ":path", descriptor_key: path, skip_if_absent: true }
                                - request_headers: { header_name: authorization, descriptor_key: header.authorization, skip_if_absent: true }
                                - request_headers: { header_name: cookie, descriptor_key: header.cookie, skip_if_absent: true }
                                - request_headers: { header_name: x-api-key, descriptor_key: header.x-api-key, skip_if_absent: true }
                                - request_headers: { header_name: x-forwarded-for, descriptor_key: header.x-forwarded-for, skip_if_absent: true }
                                - request_headers: { header_name: x-http-method, descriptor_key: header.x-http-method, skip_if_absent: true }
                                - request_headers: { header_name: x-http-method-override, descriptor_key: header.x-http-method-override, skip_if_absent: true }
                                - request_headers: { header_name: x-method-override, descriptor_key: header.x-method-override, skip_if_absent: true }

  clusters:
    - name: site
      load_assignment:
        cluster_name: site
        endpoints: [{ lb_endpoints: [{ endpoint: { address: { socket_address: { address: 127.0.0.1, port_value: 3000 } } } }] }]
    - name: tidegate
      typed_extension_protocol_options:
        envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
          "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
          explicit_http_config: { http2_protocol_options: {} }
      load_assignment:
        cluster_name: tidegate
        endpoints: [{ lb_endpoints: [{ endpoint: { address: { socket_address: { address: 127.0.0.1, port_value: 8083 } } } }] }]
