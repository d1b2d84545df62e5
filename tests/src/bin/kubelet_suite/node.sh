#!/bin/sh
# Process 1 of the guest. It brings up the node, and then gives the suite a shell on port 2200.
set -eu
# The daemons rewrite kernel settings and cgroups for the whole machine.
[ $$ = 1 ] || { echo "this runs only as the guest's init" >&2; exit 1; }

# Emulation is slow, so Go trades memory for fewer collections.
export PATH=/usr/sbin:/usr/bin:/sbin:/bin:/busybox GOGC=400
busybox mkdir -p /busybox /dev /proc /run /sys /tmp /var/log /etc/cni/net.d /etc/containerd
busybox mount -t proc proc /proc
busybox --install -s /busybox
mount -t sysfs sys /sys
mount -t devtmpfs dev /dev
mkdir -p /dev/pts /dev/shm
mount -t devpts pts /dev/pts
mount -t tmpfs run /run
ln -s /run /var/run
mount -t cgroup2 cgroup /sys/fs/cgroup
mount --make-rshared /
# In the root cgroup, the daemons would starve the pods.
mkdir /sys/fs/cgroup/system.slice
echo 1 >/sys/fs/cgroup/system.slice/cgroup.procs

# What the packages' own scripts would have set up.
for name in iptables iptables-save iptables-restore ip6tables ip6tables-save ip6tables-restore; do
    ln -s xtables-nft-multi /usr/sbin/$name
done
echo root:x:0:0::/:/bin/sh >/etc/passwd
echo root:x:0: >/etc/group
echo 127.0.0.1 localhost >/etc/hosts
echo PRETTY_NAME=lab >/etc/os-release
tr -d - </proc/sys/kernel/random/uuid >/etc/machine-id
echo nameserver 192.0.2.1 >/etc/resolv.conf

modprobe -a virtio_net overlay veth nf_conntrack
hostname guest
ip link set lo up
ip link set eth0 up
ip address add 192.0.2.2/24 dev eth0
ip route add default via 192.0.2.1
echo 1 >/proc/sys/net/ipv4/ip_forward

# Notes each pod whose queries take the ordinary path. The agent's own have a hop limit of 255.
nft -f - <<'END'
table ip witness {
    set ordinary { type ipv4_addr; flags dynamic; }
    chain prerouting {
        type filter hook prerouting priority raw
        ip saddr 10.244.0.0/24 udp dport 53 ip ttl != 255 add @ordinary { ip saddr }
        ip saddr 10.244.0.0/24 tcp dport 53 tcp flags syn ip ttl != 255 add @ordinary { ip saddr }
    }
}
END

cat >/etc/cni/net.d/10-pods.conflist <<'END'
{"cniVersion": "0.4.0", "name": "pods", "plugins": [{"type": "ptp",
  "ipam": {"type": "host-local", "subnet": "10.244.0.0/24", "routes": [{"dst": "0.0.0.0/0"}]}}]}
END
cat >/etc/containerd/config.toml <<'END'
version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "lab.example/tools:lab"
cni.bin_dir = "/usr/lib/cni"
END
containerd >/lab/containerd.log 2>&1 &

exec nc -ll -p 2200 -e /bin/sh
