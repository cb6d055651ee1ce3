# BVLC Caffe 1.0 with pycaffe, as `bench install-caffe` installs it. From the repository's root:
#
#   docker build -f docker/Dockerfile -t bench-caffe bench/devices
#   bench devices add caffe --docker bench-caffe
#
# BASE may be any x86-64 Debian or Ubuntu image that has micromamba.
ARG BASE=mambaorg/micromamba:2-debian12-slim
FROM ${BASE}
USER root

# Caffe links to OpenCV, which wants these even with no screen.
RUN apt-get update -qq \
    && apt-get install -y -qq --no-install-recommends libgl1 \
    && rm -rf /var/lib/apt/lists/*

COPY install-caffe.sh /tmp/
RUN bash /tmp/install-caffe.sh /opt/caffe && micromamba clean --all --force-pkgs-dirs --yes

ENV PATH=/opt/caffe/bin:$PATH
ENTRYPOINT []
CMD ["python3"]
