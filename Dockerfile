# The same image as `cargo xtask image` writes.
FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo rustc --locked --release --package dns-agent --bin dns-agent -- -Ctarget-feature=+crt-static -Cstrip=symbols

FROM scratch
COPY --from=build /source/target/release/dns-agent /usr/local/bin/dns-agent
ENV PATH=/usr/local/bin
ENTRYPOINT ["/usr/local/bin/dns-agent"]
CMD ["run"]
