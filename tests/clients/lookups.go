// Lookups resolves each argument with Go's own resolver, and prints a line of answers for each.
// A name that begins with an underscore is asked for SRV, and any other for its addresses.
// If LOOKUPS is set, a lookup that fails prints an empty line. If it is "canonical", each line ends
// with "=" and the canonical name.
package main

import (
	"context"
	"fmt"
	"log"
	"net"
	"os"
	"strings"
)

func lookUp(name string) ([]string, error) {
	resolver := net.Resolver{PreferGo: true}
	if !strings.HasPrefix(name, "_") {
		addresses, err := resolver.LookupHost(context.Background(), name)
		if err != nil || os.Getenv("LOOKUPS") != "canonical" {
			return addresses, err
		}
		canonical, err := resolver.LookupCNAME(context.Background(), name)
		return append(addresses, "="+canonical), err
	}
	_, records, err := resolver.LookupSRV(context.Background(), "", "", name)
	var targets []string
	for _, record := range records {
		targets = append(targets, record.Target)
	}
	return targets, err
}

func main() {
	for _, name := range os.Args[1:] {
		answers, err := lookUp(name)
		if err != nil && os.Getenv("LOOKUPS") == "" {
			log.Fatal(err)
		}
		fmt.Println(strings.Join(answers, " "))
	}
}
