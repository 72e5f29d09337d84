FROM rust:1.100-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo install --locked --path crates/tidegate-cli --root /usr/local

FROM debian:bookworm-slim
RUN apt-get update \
 && apt-get install --yes --no-install-recommends ca-certificates \
 && rm -rf /var/lib/apt/lists/* \
 && install --directory --owner 10001 --group 10001 --mode 700 /etc/tidegate/state
COPY --from=build /usr/local/bin/tidegate /usr/local/bin/
USER 10001:10001
# Mount tidegate.toml here. The memory store keeps its state folder beside it.
WORKDIR /etc/tidegate
EXPOSE 8080
ENTRYPOINT ["tidegate"]
CMD ["serve"]
