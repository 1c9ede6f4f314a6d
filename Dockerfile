# `--build-context build=FOLDER` replaces this stage with a folder that has the binary already.
FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo build --locked --release && strip -o /pipeline target/release/pipeline

FROM debian:bookworm-slim
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates && rm -rf /var/lib/apt/lists
COPY --from=build /pipeline /usr/local/bin/
USER 65532
ENTRYPOINT ["pipeline"]
