name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: write

jobs:
  release:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    env:
      # Such as HOST/OWNER/reflex. Without it, the image is only attached to the release.
      IMAGE: ${{ vars.IMAGE }}
    steps:
      - uses: actions/checkout@v4
      - run: rustup default 1.95.0
      - name: Check that the tag is the version
        run: grep -x "appVersion:.${GITHUB_REF_NAME#v}" deploy/chart/Chart.yaml
      - run: cargo xtask image --arch amd64 --arch arm64
      - run: helm package deploy/chart --destination target
      - name: Push the image
        if: env.IMAGE != ''
        env:
          CREDENTIALS: ${{ secrets.REGISTRY_CREDENTIALS }}
        run: skopeo copy --all --dest-creds "$CREDENTIALS" oci-archive:target/reflex.oci.tar "docker://$IMAGE:${GITHUB_REF_NAME#v}"
      - name: Publish the release
        env:
          GH_TOKEN: ${{ github.token }}
        run: gh release create "$GITHUB_REF_NAME" --generate-notes target/reflex.oci.tar target/reflex-*.tgz deploy/reflex.yaml
