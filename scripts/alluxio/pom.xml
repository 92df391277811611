<?xml version="1.0" encoding="UTF-8"?>
<!-- Builds nothing: it names the jars of an Alluxio server for install_services.sh. -->
<project xmlns="http://maven.apache.org/POM/4.0.0">
  <modelVersion>4.0.0</modelVersion>
  <groupId>dlexp</groupId>
  <artifactId>alluxio-server</artifactId>
  <version>1</version>
  <packaging>pom</packaging>

  <properties>
    <alluxio>2.9.6</alluxio>
  </properties>

  <dependencyManagement>
    <dependencies>
      <dependency>
        <groupId>org.alluxio</groupId><artifactId>alluxio-parent</artifactId><version>${alluxio}</version>
        <type>pom</type><scope>import</scope>
      </dependency>
    </dependencies>
  </dependencyManagement>

  <dependencies>
    <dependency><groupId>org.alluxio</groupId><artifactId>alluxio-core-server-master</artifactId><version>${alluxio}</version></dependency>
    <dependency><groupId>org.alluxio</groupId><artifactId>alluxio-core-server-worker</artifactId><version>${alluxio}</version></dependency>
    <dependency><groupId>org.alluxio</groupId><artifactId>alluxio-core-server-proxy</artifactId><version>${alluxio}</version></dependency>
    <dependency><groupId>org.alluxio</groupId><artifactId>alluxio-underfs-local</artifactId><version>${alluxio}</version></dependency>
    <dependency><groupId>org.alluxio</groupId><artifactId>alluxio-underfs-s3a</artifactId><version>${alluxio}</version></dependency>
    <dependency><groupId>org.alluxio</groupId><artifactId>alluxio-integration-fuse</artifactId><version>${alluxio}</version></dependency>
  </dependencies>
</project>
